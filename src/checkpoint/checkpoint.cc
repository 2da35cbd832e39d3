#include <weightpulse/checkpoint.h>

#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/gguf_model.h"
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
  for (size_t i = 0; i < input.plan().files.size(); ++i)
    refuse_same_file(out, input.file(i).path());
  if (!input.is_folder()) return;
  for (const auto& [name, bytes] : input.plan().indexes) refuse_same_file(out, input.path() / name);
  for (const std::string& name : list_side_files(input.path(), input.subfolders()))
    refuse_same_file(out, input.path() / name);
}

void refuse_overwriting(const fs::path& out, std::span<const Patch> patches) {
  for (const Patch& patch : patches) {
    if (const auto* file = dynamic_cast<const File*>(&patch.blob()))
      refuse_same_file(out, file->path());
  }
}

Patch encode_checkpoint(const CheckpointFiles* before, const CheckpointFiles& after,
                        const fs::path& out, const DiffOptions& options) {
  if (before != nullptr) before->check_whole();
  after.check_whole();
  refuse_gguf_cast(after.schema(), options.cast);
  if (before != nullptr) refuse_overwriting(out, *before);
  refuse_overwriting(out, after);
  write_patch_file(before, CastSource(after, options.cast), options.codec, out, options.execution);
  return Patch::open(out);
}

/// Returns `base` without its subfolders, if `patches` cover only the top folder's weights. Returns
/// null if all of `base` is to be used.
std::unique_ptr<CheckpointFiles> narrowed(const CheckpointFiles& base,
                                          std::span<const Patch> patches) {
  if (!base.has_subfolders() || patches.empty()) return nullptr;
  const Schema& wanted = patches.back().tensors();
  if (auto top = base.top_only();
      top && top->schema() == wanted && (base.schema() != wanted || !base.is_whole()))
    return top;
  base.check_whole();
  return nullptr;
}

void check_still_tied(const CheckpointFiles& base, const Patch& last) {
  const Index& index = last.container().index();
  for (const auto& [name, kept] : base.omitted()) {
    if (index.crcs[*find_tensor(index.schema, name)] ==
        index.crcs[*find_tensor(index.schema, kept)])
      continue;
    throw SchemaMismatch(concat(base.path(), " ties tensor ", quote(name), " to ", quote(kept),
                                ", but the patch gives them different contents"));
  }
}

Digest apply_to_gguf(const CheckpointFiles* base, std::span<const Patch> patches,
                     const fs::path& out, const Execution& execution) {
  const PatchedSource result(base, patches);
  for (const std::string& name : gguf_file_names(out, count_gguf_files(result.schema()))) {
    if (base != nullptr) refuse_overwriting(out.parent_path() / name, *base);
    refuse_overwriting(out.parent_path() / name, patches);
  }
  std::vector<PendingFile> files = write_gguf_files(result, base, out, execution);
  replace_gguf_files(files);
  return patches.back().target();
}

}  // namespace

Checkpoint Checkpoint::open(const fs::path& path) {
  Checkpoint checkpoint;
  checkpoint.files_ = std::make_shared<CheckpointFiles>(local_path(path));
  return checkpoint;
}

const std::vector<TensorInfo>& Checkpoint::tensors() const { return files_->schema(); }

std::string_view Checkpoint::stored_type(size_t tensor) const {
  const TensorInfo& info = tensors().at(tensor);
  const auto& types = files_->plan().files[files_->place_of(tensor).first].header.types;
  const auto found = types.find(info.name);
  return found != types.end() ? found->second : to_string(info.dtype);
}

Digest digest(const Checkpoint& checkpoint, const Execution& execution, const Cast& cast) {
  refuse_gguf_cast(checkpoint.tensors(), cast);
  checkpoint.files().check_whole();
  return scan(CastSource(checkpoint.files(), cast), execution);
}

Patch diff(const Checkpoint& before, const Checkpoint& after, const fs::path& out,
           const DiffOptions& options) {
  return encode_checkpoint(&before.files(), after.files(), local_path(out), options);
}

Patch anchor(const Checkpoint& checkpoint, const fs::path& out, const DiffOptions& options) {
  return encode_checkpoint(nullptr, checkpoint.files(), local_path(out), options);
}

Digest apply(const Checkpoint& base, std::span<const Patch> patches, const fs::path& out,
             const Execution& execution) {
  const fs::path path = local_path(out);
  refuse_overwriting(path, base.files());
  refuse_overwriting(path, patches);
  const auto top = narrowed(base.files(), patches);
  const CheckpointFiles& files = top ? *top : base.files();
  const PatchedSource result(&files, patches);
  check_same_schema(result.schema(), "the patch", files.schema(), "these weights");
  if (files.is_gguf()) return apply_to_gguf(&files, patches, path, execution);
  check_still_tied(files, patches.back());
  const Prove prove = prover(result, &files, execution);
  if (!files.is_folder()) {
    write_files({{result, prove}}, files.plan(),
                [&](const std::string& /*name*/) -> const fs::path& { return path; })
        .front()
        .replace();
    return patches.back().target();
  }
  const SideFiles side_files = read_side_files(files.path(), files.subfolders());
  PendingFolder folder(path);
  const auto path_of = [&](const std::string& name) {
    create_folders((folder.staging() / name).parent_path());
    return folder.staging() / name;
  };
  for (PendingFile& file : write_files({{result, prove}}, files.plan(), path_of)) file.replace();
  for (PendingFile& file : write_side_files(side_files, folder.staging())) file.replace();
  folder.commit();
  return patches.back().target();
}

Digest apply(std::span<const Patch> patches, const fs::path& out, const Execution& execution) {
  const fs::path path = local_path(out);
  refuse_overwriting(path, patches);
  const PatchedSource result(nullptr, patches);
  if (count_gguf_files(result.schema()) != 0)
    return apply_to_gguf(nullptr, patches, path, execution);
  const FilePlan plan = plan_single_files(result.schema(), {});
  if (plan.files.size() > 1) {
    throw InvalidArgument(
        concat(result.schema().size(), " tensors are more than one safetensors file can list"));
  }
  write_files({{result, prover(result, nullptr, execution)}}, plan,
              [&](const std::string& /*name*/) -> const fs::path& { return path; })
      .front()
      .replace();
  return patches.back().target();
}

Digest verify(const Checkpoint& base, std::span<const Patch> patches, const Execution& execution) {
  const auto top = narrowed(base.files(), patches);
  return PatchedSource(top ? top.get() : &base.files(), patches).prove(execution, "verifying");
}

Digest verify(std::span<const Patch> patches, const Execution& execution) {
  return PatchedSource(nullptr, patches).prove(execution, "verifying");
}

}  // namespace weightpulse
