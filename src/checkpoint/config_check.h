#pragma once

#include "checkpoint/side_files.h"
#include "tensor/schema.h"

// Whether a model's config describes its tensors. Only what holds for every family of models is
// checked, so a config that passes may still be another model's.
namespace weightpulse {

/// How the config in `files` contradicts the names, shapes or quantisation of `tensors`. Empty if
/// it does not, or if there is no config.
std::optional<std::string> find_contradiction(const SideFiles& files, const Schema& tensors);

/// As above, for a config that would have a loader turn BF16 tensors into F16, or the reverse.
std::optional<std::string> find_lossy_dtype(const SideFiles& files, const Schema& tensors);
/// Makes the config in `files` name the dtype that most of `tensors` have, if it names another.
void mend_dtype(SideFiles& files, const Schema& tensors);

/// The folder's config.json alone, or nothing if it has none.
SideFiles read_config(const fs::path& folder);
/// Whether two configs name the same type of model, and the same quantisation.
bool is_same_kind(const SideFiles& first, const SideFiles& second);

/// The tensors of the checkpoint `held` that belong to the model of `files`, although `published`
/// has nothing of their layers: draft layers, say, or a frozen tower. Empty if the two name their
/// layers differently, since a stale tensor could then hide a published one.
Schema list_untrained(const Schema& held, const Schema& published, const SideFiles& files);
/// Whether the tensors include a language model's embeddings, and so are no mere part of a model.
bool has_embeddings(const Schema& tensors);
/// The tensors of both, in order. No name may be in both.
Schema joined(const Schema& first, const Schema& second);

}  // namespace weightpulse
