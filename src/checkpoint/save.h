#pragma once

#include "checkpoint/files.h"
#include "patch/replay.h"

namespace weightpulse {

/// One file for each of `weights_names` that has tensors, with the metadata of any `published`
/// files. Where one header cannot list the tensors, they become shards with an index.
FilePlan plan_single_files(const Schema& schema, const std::vector<std::string>& weights_names,
                           const Omitted& omitted = {}, const FilePlan* published = nullptr);
/// `plan` with the dtypes that its tensors have in `wire`.
FilePlan plan_cast(FilePlan plan, const Schema& wire);

/// Receives a cell's bytes. `held` is a checkpoint whose files already hold those bytes, or null.
using CellWriter = std::function<void(const Cell&, ByteView, const CheckpointFiles* held)>;
/// Passes every cell of a source to `write`, and throws unless the cells have the right digest.
using Prove = std::function<void(const CellWriter& write)>;
/// `base` is the checkpoint that the patches of `source` apply to, or null.
Prove prover(const PatchedSource& source, const CheckpointFiles* base, const Execution& execution);

/// Tensors to write, and the pass that proves them.
struct ProvedSource {
  const Source& source;
  Prove prove;
};

/// Writes the `sources` as `plan` says, and proves them. Cells that other files hold at the same
/// offset are cloned from there, where the file system can. The caller commits the files, in order.
std::vector<PendingFile> write_files(const std::vector<ProvedSource>& sources, const FilePlan& plan,
                                     const std::function<fs::path(const std::string&)>& path_of);

/// As `plan_gguf`. If the headers are bad, `source` is proved first, so that wrong base weights are
/// not reported as a corrupt patch.
FilePlan plan_patched_gguf(const PatchedSource& source, const fs::path& first,
                           const Execution& execution);
/// As `write_files`, for a source that stands for GGUF files. `base` is as for `prover`.
std::vector<PendingFile> write_gguf_files(const PatchedSource& source, const CheckpointFiles* base,
                                          const fs::path& first, const Execution& execution);

/// Writes `file` from its start. The file must outlive the sink.
Sink sink_into(const File& file);

/// As `write_patch`, to a file that appears whole or not at all.
void write_patch_file(const Source* before, const Source& after, Codec codec, const fs::path& path,
                      const Execution& execution);

}  // namespace weightpulse
