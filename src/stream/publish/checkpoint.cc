#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "checkpoint/save.h"
#include "stream/publish/writer.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

/// `files` with the tensor names of the stream's schema `wanted`, if the names differ only by ties.
/// With `top_only`, the subfolders are left out. Null if `files` need no change.
std::unique_ptr<CheckpointFiles> fitted(const CheckpointFiles& files, const Schema& wanted,
                                        const SideFiles& side_files, bool top_only) {
  if (!top_only && (wanted.empty() || std::ranges::equal(files.schema(), wanted, {},
                                                         &TensorInfo::name, &TensorInfo::name)))
    return nullptr;
  auto own = top_only ? files.top_only() : std::make_unique<CheckpointFiles>(files.path());
  if (!own) return nullptr;
  const Omitted omitted = own->omitted();
  own->fit(
      wanted, [&](const std::string& name) { return omitted.contains(name); },
      [&](const std::string& name, bool is_only_match) {
        return is_only_match && is_head(name) && ties_head(side_files) == true;
      });
  return own;
}

void warn_of_unsent_weights(const CheckpointFiles& files, const StreamOptions& options) {
  if (!files.is_folder() || !options.warn) return;
  std::vector<std::string> subfolders = files.subfolders();
  subfolders.emplace_back();
  for (const std::string& subfolder : subfolders) {
    for (const std::string& name :
         list_other_weights(files.path(), subfolder, files.plan().names())) {
      if (name.ends_with(".safetensors"))
        options.warn(
            concat(files.path() / name, " is not part of the model, and is not published"));
    }
  }
}

/// A baseline for one step, with nothing in memory: the stream's version is rebuilt as it is read.
class RebuiltBaseline final : public Baseline {
 public:
  /// `earlier`, if set, may hold a version to rebuild from. It must outlive the baseline.
  explicit RebuiltBaseline(const std::optional<CastSource>& earlier) : earlier_(earlier) {}

  const Source& source() const override { return *(before_ ? before_.get() : after_.get()); }
  bool is_kept() const override { return false; }
  void advance(const StreamContext& /*context*/, Edits& /*edits*/) override { before_.reset(); }

  void take(const StreamContext& /*context*/, ShardPlan plan, const Share& share) override {
    set_plan(std::move(plan));
    before_.reset();
    after_ = std::make_unique<ShareRanges>(share, this->plan().schema, this->plan().own());
  }

  void resume(const StreamContext& context, Group& /*group*/, ShardPlan plan, const Share& share,
              const Record& head) override {
    take(context, std::move(plan), share);
    RouteFinder routes(context, head);
    rebuilt_.emplace(routes, head.version, earlier_ ? &*earlier_ : nullptr,
                     earlier_ ? std::optional(scan(*earlier_, context.execution())) : std::nullopt);
    if (rebuilt_->source().schema() != this->plan().schema)
      throw CorruptData("a patch has other tensors than its record");
    before_ = std::make_unique<RangeSource>(rebuilt_->source(), this->plan().own());
  }

 private:
  const std::optional<CastSource>& earlier_;
  std::optional<Rebuilt> rebuilt_;
  std::unique_ptr<Source> before_;
  std::unique_ptr<Source> after_;
};

}  // namespace

Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options, const PublishOptions& step_options,
                  const std::optional<Checkpoint>& base) {
  const CheckpointFiles& given = checkpoint.files();
  check_keep(given.schema(), options.cast);
  refuse_gguf_cast(given.schema(), options.cast);
  SideFiles side_files;
  if (given.is_folder() && options.files.empty())
    side_files = read_side_files(given.path(), given.subfolders());
  PublisherOptions in_foreground = options;
  in_foreground.background = false;
  std::unique_ptr<CheckpointFiles> own;
  std::unique_ptr<CheckpointFiles> own_base;
  std::optional<CastSource> earlier;
  Writer writer(store, std::make_shared<Group>(), in_foreground, Writer::Backlog::kNone,
                std::make_unique<RebuiltBaseline>(earlier));

  // A stream that began before subfolders were published goes on without them.
  const Schema none;
  const Schema& wanted = step_options.anchor ? none : writer.found_tensors();
  const bool top_only =
      given.has_subfolders() && !wanted.empty() && !writer.committer()->head()->headers &&
      std::ranges::none_of(given.subfolders(), [&](const std::string& subfolder) {
        return std::ranges::any_of(
            wanted, [&](const TensorInfo& tensor) { return tensor.name.starts_with(subfolder); });
      });
  if (top_only) {
    std::erase_if(side_files, [&](const auto& file) {
      return std::ranges::count(given.subfolders(), subfolder_of(file.first)) != 0;
    });
    if (options.stream.warn) {
      options.stream.warn(concat("the subfolders of ", given.path(), " are not published, since ",
                                 store->name(),
                                 " began without them; publish an anchor to add them"));
    }
  } else {
    given.check_whole();
  }
  own = fitted(given, wanted, side_files, top_only);
  const CheckpointFiles& files = own ? *own : given;
  if (base) {
    own_base = fitted(base->files(), wanted, side_files, top_only);
    const CheckpointFiles& start = own_base ? *own_base : base->files();
    earlier.emplace(start, cast_schema(start.schema(), options.cast));
  }
  const CastSource weights(files, options.cast);
  warn_of_unsent_weights(files, options.stream);

  FilePlan plan = plan_cast(files.plan(), weights.schema());
  std::optional<FolderFiles> folder;
  if (files.is_folder()) {
    folder = {plan.weights_names, std::move(side_files)};
  } else if (!is_plain_path(plan.files[0].name) || !plan.files[0].name.ends_with(".safetensors")) {
    plan.weights_names[0] = plan.files[0].name = kWeightsName;
  }
  writer.committer()->attacher().set_checkpoint(
      std::move(folder), top_only || files.is_gguf() ? std::nullopt : encode_attachment(plan));
  return writer.publish([&](const Cast& /*cast*/) { return Share(weights); }, step, step_options);
}

}  // namespace weightpulse
