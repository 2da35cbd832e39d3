#pragma once

#include <weightpulse/patch.h>

#include <set>

namespace weightpulse {

/// The names to stage in a Mirror: the tensors that `update` changes, and the `differing` tensors.
inline std::vector<std::string> names_to_write(const std::optional<Update>& update,
                                               const std::vector<std::string>& differing) {
  std::set<std::string> names(differing.begin(), differing.end());
  if (update) std::ranges::move(update->changed_tensors(), std::inserter(names, names.end()));
  return {names.begin(), names.end()};
}

}  // namespace weightpulse
