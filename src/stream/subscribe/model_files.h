#pragma once

#include "base/file.h"
#include "stream/format/context.h"
#include "tensor/schema.h"

namespace weightpulse {

/// The files that loaders take for the weights called `name` in `folder`: that file, an index by
/// that name, and its shards, with the index last.
std::vector<fs::path> weight_files_of(const fs::path& folder, const std::string& name);

/// If those hold a model that has none of the tensors of `schema`, moves it to a subfolder, with
/// its config and tokenizer files, and warns.
void move_aside_unrelated(const StreamContext& context, const fs::path& folder,
                          const std::string& name, const Schema& schema);

}  // namespace weightpulse
