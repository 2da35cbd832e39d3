#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "checkpoint/save.h"
#include "stream/publish/writer.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

/// `files` with the tensor names of the schema `wanted`, if the names differ only by ties. Null if
/// `files` need no change.
std::unique_ptr<CheckpointFiles> fitted(const CheckpointFiles& files, const Schema& wanted,
                                        const SideFiles& side_files) {
  if (wanted.empty() ||
      std::ranges::equal(files.schema(), wanted, {}, &TensorInfo::name, &TensorInfo::name))
    return nullptr;
  auto own = std::make_unique<CheckpointFiles>(files.path());
  const Omitted omitted = own->omitted();
  own->fit(
      wanted, [&](const std::string& name) { return omitted.contains(name); },
      [&](const std::string& name, bool is_only_match) {
        return is_only_match && is_head(name) && ties_head(side_files) == true;
      });
  return own;
}

/// Engines load every safetensors file of a folder, so a worker's model would lack the tensors of
/// one that is left behind. Another copy of the model is no loss.
void refuse_unsent_weights(const CheckpointFiles& files) {
  if (!files.is_folder()) return;
  std::vector<std::string> subfolders = files.subfolders();
  if (!is_present(files.path() / kPipelineConfigName)) subfolders.emplace_back();
  for (const std::string& subfolder : subfolders) {
    for (const std::string& name :
         list_other_weights(files.path(), subfolder, files.plan().names())) {
      if (!name.ends_with(".safetensors") || name.starts_with(subfolder + "consolidated")) continue;
      const auto is_sent = [&](const TensorInfo& tensor) {
        return find_tensor(files.schema(), subfolder + tensor.name).has_value();
      };
      if (std::ranges::any_of(CheckpointFiles(files.path() / name).schema(), is_sent)) continue;
      throw InvalidArgument(concat(files.path() / name,
                                   " has tensors that would not be published; ",
                                   "list them in the model's index, or move the file away"));
    }
  }
}

/// A baseline for one step, with nothing in memory: the stream's version is rebuilt as it is read.
class RebuiltBaseline final : public Baseline {
 public:
  /// `earlier`, if set, may hold a version to rebuild from. It must outlive the baseline.
  explicit RebuiltBaseline(const std::optional<Share>& earlier) : earlier_(earlier) {}

  const Source& source() const override { return *(before_ ? before_.get() : after_.get()); }
  bool is_kept() const override { return false; }
  void advance(const StreamContext& /*context*/, Edits& /*edits*/) override { before_.reset(); }

  void take(const StreamContext& /*context*/, ShardPlan plan, const Share& share) override {
    set_plan(std::move(plan));
    before_.reset();
    after_ = std::make_unique<ShareRanges>(share, this->plan().schema, this->plan().own());
  }

  void take_start(const StreamContext& context, ShardPlan plan, const Share& share,
                  std::shared_ptr<const Source> start) override {
    take(context, std::move(plan), share);
    start_ = std::move(start);
    before_ = std::make_unique<RangeSource>(*start_, this->plan().own());
  }

  void resume(const StreamContext& context, Group& /*group*/, ShardPlan plan, const Share& share,
              const Record& head) override {
    take(context, std::move(plan), share);
    RouteFinder routes(context, head);
    rebuilt_.emplace(
        routes, head.version, earlier_ ? &earlier_->source() : nullptr,
        earlier_ ? std::optional(scan(earlier_->source(), context.execution())) : std::nullopt);
    if (rebuilt_->source().schema() != this->plan().schema)
      throw CorruptData("a patch has other tensors than its record");
    before_ = std::make_unique<RangeSource>(rebuilt_->source(), this->plan().own());
  }

 private:
  const std::optional<Share>& earlier_;
  std::optional<Rebuilt> rebuilt_;
  std::shared_ptr<const Source> start_;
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
  if (options.quantize && given.is_gguf())
    throw InvalidArgument("a recipe takes safetensors, but this is a GGUF model");
  given.check_whole();
  refuse_unsent_weights(given);
  SideFiles side_files;
  if (given.is_folder() && options.files.empty())
    side_files = read_side_files(given.path(), given.subfolders());
  PublisherOptions in_foreground = options;
  in_foreground.background = false;
  std::unique_ptr<CheckpointFiles> own;
  std::unique_ptr<CheckpointFiles> own_base;
  std::optional<CastSource> cast_base;
  std::optional<Share> earlier;
  Writer writer(store, std::make_shared<Group>(), in_foreground, Writer::Backlog::kNone,
                std::make_unique<RebuiltBaseline>(earlier));

  const Schema none;
  const Schema& rollout = options.quantize ? options.quantize->details().rollout : none;
  const Schema& wanted =
      step_options.anchor || writer.found_tensors().empty() ? rollout : writer.found_tensors();
  own = fitted(given, wanted, side_files);
  const CheckpointFiles& files = own ? *own : given;
  if (base) {
    own_base = fitted(base->files(), wanted, side_files);
    const CheckpointFiles& start = own_base ? *own_base : base->files();
    if (options.quantize && start.schema() != wanted) {
      earlier = Quantizer(*options.quantize, options.cast, nullptr, options.stream.execution)
                    .quantize(Share(start));
    } else {
      earlier.emplace(cast_base.emplace(start, cast_schema(start.schema(), options.cast)));
    }
  }
  const CastSource weights(files, options.quantize ? Cast() : options.cast);

  FilePlan plan = plan_cast(files.plan(), weights.schema());
  std::optional<FolderFiles> folder;
  if (files.is_folder()) {
    folder = {plan.weights_names, std::move(side_files)};
  } else if (!is_plain_path(plan.files[0].name) || !plan.files[0].name.ends_with(".safetensors")) {
    plan.weights_names[0] = plan.files[0].name = kWeightsName;
  }
  writer.committer()->attacher().set_checkpoint(
      std::move(folder),
      options.quantize || files.is_gguf() ? std::nullopt : encode_attachment(plan),
      options.quantize || weights.schema() != files.schema());
  return writer.publish([&](const Cast& /*cast*/) { return Share(weights); }, step, step_options);
}

}  // namespace weightpulse
