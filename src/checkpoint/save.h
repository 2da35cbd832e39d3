#pragma once

#include "checkpoint/files.h"
#include "patch/replay.h"

namespace weightpulse {

/// Writes `source` as the safetensors file `path`, and proves it. The caller commits the files, in
/// order. If one header cannot list the tensors, they are shards beside `path`, named after
/// `tag`, and then their index; with no `tag`, that throws InvalidArgument.
std::vector<PendingFile> write_safetensors(const PatchedSource& source, const fs::path& path,
                                           const Execution& execution, std::string_view tag = {});

/// Writes `source` with the headers and shards of `model`, which must have the same tensors.
/// `path_of` says where each shard goes. Proves the result before any file appears.
void write_like(const CheckpointFiles& model, const PatchedSource& source,
                const std::function<fs::path(const std::string& shard_name)>& path_of,
                const Execution& execution);

/// As `write_patch`, to a file that appears whole or not at all.
void write_patch_file(const Source* before, const Source& after, Codec codec, const fs::path& path,
                      const Execution& execution);

}  // namespace weightpulse
