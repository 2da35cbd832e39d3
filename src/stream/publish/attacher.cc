#include "stream/publish/attacher.h"

#include "base/text.h"

namespace weightpulse {

Attacher::Attacher(const StreamContext& context, const fs::path& files) : context_(context) {
  if (files.empty()) return;
  const fs::path folder = local_path(files);
  const std::vector<std::string> subfolders = list_subfolders(folder);
  folder_ = {.side_files = read_side_files(folder, subfolders)};
  for (const std::string& subfolder : subfolders) {
    std::ranges::move(list_other_weights(folder, subfolder, {}),
                      std::back_inserter(weights_beside_files_));
  }
}

void Attacher::set_checkpoint(std::optional<FolderFiles> folder, std::optional<Bytes> headers) {
  is_checkpoint_ = true;
  headers_ = std::move(headers);
  if (!folder) return;
  if (folder_) folder->side_files = std::move(folder_->side_files);
  folder_ = std::move(folder);
  has_weights_names_ = true;
}

std::optional<FolderFiles> Attacher::read_from(const Record& head) const {
  try {
    return read_folder_files(context_, head);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context_.warn_once(
        error,
        "going on without the config and tokenizer files; pass `files` (--files) to restore them");
    return std::nullopt;
  }
}

FolderFiles Attacher::compose(const Schema& schema, const ModelDescription& model) const {
  FolderFiles files = folder_.value_or(FolderFiles());
  // A loader tells a model from an adapter by which config it finds, so keep only one.
  if (!model.files.empty())
    files.side_files.erase(model.files.contains(kAdapterConfigName) ? kConfigName
                                                                    : kAdapterConfigName);
  for (const auto& [name, content] : model.files) files.side_files[name] = content;
  files.views = model.views;
  check_quantization(files.side_files, schema);

  const auto has_tensors = [&](const std::string& name) {
    const std::string subfolder = subfolder_of(name);
    return std::ranges::any_of(
        schema, [&](const TensorInfo& tensor) { return tensor.name.starts_with(subfolder); });
  };
  if (!has_weights_names_ || !model.files.empty() ||
      !std::ranges::all_of(files.weights_names, has_tensors))
    files.weights_names = {usual_weights_name(files.side_files, schema)};

  for (const std::string& name : weights_beside_files_) {
    if (has_tensors(name)) continue;
    context_.warn(concat("the folder of `files` holds ", quote(name),
                         ", whose tensors are not published, so a synced folder will lack it"));
  }
  return files;
}

void Attacher::attach_to(Record& record, const Draft& draft, const std::optional<Record>& head,
                         const std::shared_ptr<const ModelDescription>& model) {
  // An anchor shares no attachment with earlier versions, so publishing an anchor repairs damage.
  const Record* shared = draft.base ? &*head : nullptr;
  record.tensors = attach(context_, draft.tensors,
                          shared != nullptr ? std::optional(shared->tensors) : std::nullopt,
                          record.link.to, is_thorough_);
  const bool had_files = folder_.has_value();
  if (!had_files && head && head->files) {
    folder_ = read_from(*head);
    has_weights_names_ = folder_.has_value();
  }
  if (!files_ || model != model_ || record.tensors.content != tensors_ ||
      had_files != folder_.has_value()) {
    ModelDescription described = model ? *model : ModelDescription();
    // A checkpoint with the same tensors has the layout that the stream's views describe, so the
    // views are kept.
    if (is_checkpoint_ && head && head->has_views &&
        head->tensors.content == record.tensors.content)
      described.views = read_from(*head).value_or(FolderFiles()).views;
    files_.reset();
    if (folder_ || !described.files.empty() || !described.views.empty())
      files_ = encode_attachment(compose(decode_schema(draft.tensors), described));
    has_views_ = !described.views.empty();
    model_ = model;
    tensors_ = record.tensors.content;
  }
  if (files_) {
    record.files = attach(context_, *files_, shared != nullptr ? shared->files : std::nullopt,
                          record.link.to, is_thorough_ && had_files);
  }
  record.has_views = has_views_;
  if (headers_) {
    record.headers = attach(context_, *headers_, shared != nullptr ? shared->headers : std::nullopt,
                            record.link.to, is_thorough_);
  }
  is_thorough_ = false;
}

}  // namespace weightpulse
