#include <weightpulse/publisher.h>

#include "base/text.h"
#include "stream/publish/committer.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

/// A folder's own name for its weights, such as an adapter's, which its loader will look for.
std::string weights_name(const CheckpointFiles& files) {
  const std::optional<std::string>& index = files.index_name();
  return index ? index->substr(0, index->rfind(".index.json")) : files.weight_files().front().name;
}

/// Empty if the stream cannot give its newest version back, in which case an anchor repairs it.
std::optional<Draft> draft_patch(const Committer& writer, const Record& head, const Source& weights,
                                 int64_t step, const PublisherOptions& options,
                                 const std::optional<Checkpoint>& base) {
  const StreamContext& context = writer.context();
  try {
    writer.check_schema(weights.schema());
    std::optional<CastSource> start;
    if (base) start.emplace(base->files(), options.cast);
    RouteFinder routes(context, head);
    const Rebuilt before(routes, head.version, start ? &*start : nullptr,
                         start ? std::optional(scan(*start, context.execution())) : std::nullopt);
    Draft draft(context, options.codec, &before.source(), weights, step);
    check_rebuilt(draft.base, head.version);
    return draft;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    context.warn(concat(error.what(), "; publishing an anchor instead of a patch"));
    return std::nullopt;
  }
}

}  // namespace

Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options, bool anchor,
                  const std::optional<Checkpoint>& base) {
  const CheckpointFiles& files = checkpoint.files();
  const CastSource weights(files, options.cast);
  std::optional<FolderFiles> folder_files;
  if (files.is_folder() && options.files.empty())
    folder_files = {weights_name(files), read_side_files(files.path())};
  Committer writer(store, options);
  if (folder_files) writer.set_files(*folder_files);

  std::optional<Draft> draft;
  if (const auto& head = writer.head(); head && !anchor)
    draft = draft_patch(writer, *head, weights, step, options, base);
  if (!draft) draft.emplace(writer.context(), options.codec, nullptr, weights, step);
  Published published = draft->summary;
  published.sequence = writer.commit(*draft).version.sequence;
  if (const auto upkeep = writer.plan_upkeep(weights)) upkeep();
  return published;
}

}  // namespace weightpulse
