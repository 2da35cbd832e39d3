#include "stream/publish/attacher.h"

#include "base/text.h"
#include "checkpoint/config_check.h"
#include "recipe/recipe.h"
#include "stream/format/untrained.h"

namespace weightpulse {
namespace {

/// Null if the folder has no weights that can be read, as when only its tokenizer was downloaded.
std::unique_ptr<CheckpointFiles> open_release(const fs::path& folder) {
  try {
    return std::make_unique<CheckpointFiles>(folder, std::vector<std::string>{kWeightsName});
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kIoError || error.kind() == ErrorKind::kCancelled) throw;
    return nullptr;
  }
}

}  // namespace

Attacher::Attacher(const StreamContext& context, const PublisherOptions& options)
    : context_(context),
      recipe_(options.quantize),
      release_(options.files.empty() && recipe_ ? recipe_->details().folder
                                                : local_path(options.files)) {
  if (release_.empty()) return;
  const std::vector<std::string> subfolders = list_subfolders(release_);
  folder_ = {.side_files = read_side_files(release_, subfolders)};
  for (const std::string& subfolder : subfolders) {
    std::ranges::move(list_other_weights(release_, subfolder, {}),
                      std::back_inserter(weights_beside_files_));
  }
}

void Attacher::set_checkpoint(std::optional<FolderFiles> folder, std::optional<Bytes> headers,
                              bool is_converted) {
  is_checkpoint_ = true;
  headers_ = std::move(headers);
  if (!folder) return;
  keeps_dtype_ = !is_converted && !folder_;
  if (folder_) folder->side_files = std::move(folder_->side_files);
  folder_ = std::move(folder);
  has_weights_names_ = true;
}

std::optional<FolderFiles> Attacher::read_from(const Record& head, bool has_config) const {
  try {
    return read_folder_files(context_, head);
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    constexpr std::string_view kAdvice = "pass `files` (--files) to restore them";
    if (!has_config) {
      throw InvalidArgument(
          concat(error.what(), ", so the config and tokenizer files are lost; ", kAdvice));
    }
    context_.warn_once(error, concat("going on with the model's own files alone; ", kAdvice));
    return std::nullopt;
  }
}

Schema Attacher::find_untrained(const Schema& schema, const SideFiles& files) {
  const bool has_rollout = recipe_ && !recipe_->details().rollout.empty();
  const fs::path& folder = has_rollout ? recipe_->details().folder : release_;
  // A stream of only some layers is meant for workers that have the others.
  const std::unique_ptr<CheckpointFiles> release =
      folder.empty() || !has_embeddings(schema) ? nullptr : open_release(folder);
  Schema tensors = release ? list_untrained(release->schema(), schema, files) : Schema();
  if (tensors == untrained_tensors_) return tensors;
  untrained_.reset();
  untrained_tensors_.clear();
  if (!tensors.empty()) {
    release->show_only(tensors);
    untrained_.emplace(context_, Codec::kRelative, nullptr, *release, 0);
  }
  return untrained_tensors_ = tensors;
}

FolderFiles Attacher::compose(const Schema& schema, const ModelDescription& model) {
  FolderFiles files = folder_.value_or(FolderFiles());
  SideFiles& side_files = files.side_files;
  // A loader tells a model from an adapter by which config it finds, so keep only one.
  if (!model.files.empty())
    side_files.erase(model.files.contains(kAdapterConfigName) ? kConfigName : kAdapterConfigName);
  for (const auto& [name, content] : model.files) side_files[name] = content;
  files.views = model.views;
  if (!keeps_dtype_) mend_dtype(side_files, schema);
  SideFiles described = side_files;
  if (recipe_) recipe_->details().describe(described, schema, model);
  if (const std::optional<std::string> fault = find_contradiction(described, schema)) {
    throw SchemaMismatch(concat("config.json does not describe these weights: its ", *fault,
                                "; pass the model itself, or `files` (--files) with their config"));
  }
  const Schema untrained = find_untrained(schema, described);
  if (recipe_) recipe_->details().describe(side_files, joined(schema, untrained), model);

  const auto has_tensors = [&](const std::string& name) {
    const std::string subfolder = subfolder_of(name);
    return std::ranges::any_of(
        schema, [&](const TensorInfo& tensor) { return tensor.name.starts_with(subfolder); });
  };
  if (!has_weights_names_ || !model.files.empty() ||
      !std::ranges::all_of(files.weights_names, has_tensors))
    files.weights_names = {usual_weights_name(side_files, schema)};

  for (const std::string& name : weights_beside_files_) {
    if (has_tensors(name)) continue;
    throw InvalidArgument(concat(release_ / name, " is part of the model of `files`, but its ",
                                 "tensors are not published; publish them as ",
                                 quote(subfolder_of(name) + "NAME"), ", or publish the folder"));
  }
  return files;
}

void Attacher::prepare(const Schema& schema, const std::optional<Record>& head,
                       const std::shared_ptr<const ModelDescription>& model) {
  ModelDescription described = model ? *model : ModelDescription();
  if (!folder_ && head && head->files) {
    folder_ = read_from(*head, !described.files.empty());
    has_weights_names_ = has_read_files_ = folder_.has_value();
  }
  // A checkpoint with the same tensors has the layout that the stream's views describe, so the
  // views are kept.
  if (is_checkpoint_ && head && head->has_views && is_schema_of(*head, schema))
    described.views = read_from(*head, true).value_or(FolderFiles()).views;
  prepared_.reset();
  const FolderFiles files = compose(schema, described);
  prepared_ = {model, encode_attachment(schema), {}, !files.views.empty()};
  if (folder_ || !files.side_files.empty() || !files.views.empty())
    prepared_->files = encode_attachment(files);
}

/// Without the release at hand, the tensors stay for as long as the stream's own do. A recipe's
/// config would not list them, though.
void Attacher::attach_untrained_to(Record& record, const std::optional<Record>& head) const {
  const std::optional<Attachment> earlier = head ? head->untrained : std::nullopt;
  const bool is_wanted =
      earlier && (untrained_ ? earlier->content == untrained_content(untrained_->summary.digest)
                             : !recipe_ && head->tensors.content == record.tensors.content);
  if (is_wanted && is_stored(context_.store(), earlier->object)) {
    record.untrained = earlier;
  } else if (untrained_) {
    record.untrained = attach_untrained(context_, *untrained_, record.link.to);
  } else if (is_wanted) {
    context_.warn(
        concat(context_.label(earlier->object.key), " is missing, so new workers lack ",
               "the release's untrained tensors; pass `files` (--files) to restore them"));
  }
}

void Attacher::attach_to(Record& record, const Draft& draft, const std::optional<Record>& head,
                         const std::shared_ptr<const ModelDescription>& model) {
  if (!prepared_ || prepared_->model != model || prepared_->tensors != draft.tensors)
    prepare(decode_schema(draft.tensors), head, model);
  // An anchor shares no attachment with earlier versions, so publishing one repairs damage.
  const Record* shared = draft.base && head ? &*head : nullptr;
  record.tensors = attach(context_, draft.tensors,
                          shared != nullptr ? std::optional(shared->tensors) : std::nullopt,
                          record.link.to, is_thorough_);
  if (prepared_->files) {
    record.files =
        attach(context_, *prepared_->files, shared != nullptr ? shared->files : std::nullopt,
               record.link.to, is_thorough_ && !has_read_files_);
  }
  record.has_views = prepared_->has_views;
  if (headers_) {
    record.headers = attach(context_, *headers_, shared != nullptr ? shared->headers : std::nullopt,
                            record.link.to, is_thorough_);
  }
  attach_untrained_to(record, shared != nullptr || !untrained_ ? head : std::nullopt);
  is_thorough_ = has_read_files_ = false;
}

}  // namespace weightpulse
