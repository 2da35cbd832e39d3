#pragma once

#include <weightpulse/profile.h>

namespace weightpulse {

/// A tensor's name up to its first number, as "model.layers.3". For a name with no number, the name
/// of the tensor's module.
std::string layer_of(std::string_view name);
/// A tensor's name after its first number, with any other numbers starred, as
/// "mlp.experts.*.up_proj.weight".
std::string kind_of(std::string_view name);

/// Adds up the tensors that have the same key, in natural order of the keys.
std::vector<Profile::Group> group_by(const std::vector<Profile::Group>& tensors,
                                     std::string (*key_of)(std::string_view));

}  // namespace weightpulse
