#include "stream/publish/writer.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

/// A folder's own name for its weights, such as an adapter's, which its loader will look for.
std::string weights_name(const CheckpointFiles& files) {
  const std::optional<std::string>& index = files.index_name();
  return index ? index->substr(0, index->rfind(".index.json")) : files.weight_files().front().name;
}

/// Serves for one step, and holds nothing in memory: the stream's version is rebuilt as it is read.
class RebuiltBaseline final : public Baseline {
 public:
  /// `earlier`, if any, may be a version from which to start. It must outlive this.
  explicit RebuiltBaseline(const Source* earlier) : earlier_(earlier) {}

  const Source& source() const override { return *(before_ ? before_.get() : after_.get()); }
  bool is_kept() const override { return false; }
  void advance(const StreamContext& /*context*/, Edits& /*edits*/) override { before_.reset(); }

  void take(const StreamContext& /*context*/, ShardPlan plan, const Share& share) override {
    plan_ = std::move(plan);
    before_.reset();
    after_ = std::make_unique<ShareRanges>(share, plan_.schema, plan_.own());
  }

  void resume(const StreamContext& context, Group& /*group*/, ShardPlan plan, const Share& share,
              const Record& head) override {
    take(context, std::move(plan), share);
    RouteFinder routes(context, head);
    rebuilt_.emplace(
        routes, head.version, earlier_,
        earlier_ != nullptr ? std::optional(scan(*earlier_, context.execution())) : std::nullopt);
    if (rebuilt_->source().schema() != plan_.schema)
      throw CorruptData("a patch has other tensors than its record");
    before_ = std::make_unique<RangeSource>(rebuilt_->source(), plan_.own());
  }

 private:
  const Source* earlier_;
  std::optional<Rebuilt> rebuilt_;
  std::unique_ptr<Source> before_;
  std::unique_ptr<Source> after_;
};

}  // namespace

Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options, bool anchor,
                  const std::optional<Checkpoint>& base) {
  const CheckpointFiles& files = checkpoint.files();
  const CastSource weights(files, options.cast);
  std::optional<FolderFiles> folder_files;
  if (files.is_folder() && options.files.empty())
    folder_files = {weights_name(files), read_side_files(files.path())};
  std::optional<CastSource> earlier;
  if (base) earlier.emplace(base->files(), cast_schema(base->tensors(), options.cast));
  PublisherOptions in_foreground = options;
  in_foreground.background = false;
  Writer writer(store, std::make_shared<Group>(), in_foreground, Writer::Backlog::kNone,
                std::make_unique<RebuiltBaseline>(earlier ? &*earlier : nullptr));
  if (folder_files) writer.set_files(*folder_files);
  return writer.publish([&](const Cast& /*cast*/) { return Share(weights); }, step, anchor);
}

}  // namespace weightpulse
