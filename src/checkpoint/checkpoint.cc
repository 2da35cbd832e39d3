#include <weightpulse/checkpoint.h>

#include "base/text.h"
#include "checkpoint/save.h"
#include "checkpoint/side_files.h"

namespace weightpulse {
namespace {

void refuse_same_file(const fs::path& out, const fs::path& input) {
  std::error_code ignored;
  if (fs::equivalent(out, input, ignored)) {
    throw InvalidArgument(
        concat("the output ", out, " is the input ", input, "; name another path"));
  }
}

void refuse_overwriting(const fs::path& out, const CheckpointFiles& input) {
  refuse_same_file(out, input.path());
  if (input.index_name()) refuse_same_file(out, input.path() / *input.index_name());
  if (input.is_folder() && is_side_file(out.filename().native()))
    refuse_same_file(out, input.path() / out.filename());
  for (const auto& shard : input.weight_files()) refuse_same_file(out, shard.file.path());
}

void refuse_overwriting(const fs::path& out, std::span<const Patch> patches) {
  for (const Patch& patch : patches) {
    if (const auto* file = dynamic_cast<const File*>(&patch.blob()))
      refuse_same_file(out, file->path());
  }
}

Patch encode_checkpoint(const CheckpointFiles* before, const CheckpointFiles& after,
                        const fs::path& out, const DiffOptions& options) {
  if (before != nullptr) refuse_overwriting(out, *before);
  refuse_overwriting(out, after);
  write_patch_file(before, CastSource(after, options.cast), options.codec, out, options.execution);
  return Patch::open(out);
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& path) {
  Checkpoint checkpoint;
  checkpoint.files_ = std::make_shared<CheckpointFiles>(expand_home(path));
  return checkpoint;
}

const std::vector<TensorInfo>& Checkpoint::tensors() const { return files_->schema(); }

Digest digest(const Checkpoint& checkpoint, const Execution& execution, const Cast& cast) {
  return scan(CastSource(checkpoint.files(), cast), execution);
}

Patch diff(const Checkpoint& before, const Checkpoint& after, const fs::path& out,
           const DiffOptions& options) {
  return encode_checkpoint(&before.files(), after.files(), out, options);
}

Patch anchor(const Checkpoint& checkpoint, const fs::path& out, const DiffOptions& options) {
  return encode_checkpoint(nullptr, checkpoint.files(), out, options);
}

Digest apply(const Checkpoint& base, std::span<const Patch> patches, const fs::path& out,
             const Execution& execution) {
  const CheckpointFiles& files = base.files();
  refuse_overwriting(out, files);
  refuse_overwriting(out, patches);
  const PatchedSource result(&files, patches);
  if (!files.is_folder()) {
    write_like(files, result, [&](const std::string& /*name*/) { return out; }, execution);
    return patches.back().target();
  }
  SideFiles side_files = read_side_files(files.path());
  if (const auto& index = files.index_name())
    side_files[*index] = File::open(files.path() / *index).read_all();
  PendingFolder folder(out);
  const auto path_of = [&](const std::string& name) {
    create_folders((folder.staging() / name).parent_path());
    return folder.staging() / name;
  };
  write_like(files, result, path_of, execution);
  for (PendingFile& file : write_side_files(side_files, folder.staging())) file.replace();
  folder.commit();
  return patches.back().target();
}

Digest apply(std::span<const Patch> patches, const fs::path& out, const Execution& execution) {
  refuse_overwriting(out, patches);
  const PatchedSource result(nullptr, patches);
  write_safetensors(result, out, execution).front().replace();
  return patches.back().target();
}

Digest verify(const Checkpoint& base, std::span<const Patch> patches, const Execution& execution) {
  return PatchedSource(&base.files(), patches).prove(execution, "verifying");
}

Digest verify(std::span<const Patch> patches, const Execution& execution) {
  return PatchedSource(nullptr, patches).prove(execution, "verifying");
}

}  // namespace weightpulse
