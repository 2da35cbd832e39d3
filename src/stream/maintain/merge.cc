#include <weightpulse/stream.h>

#include "stream/format/draft.h"
#include "stream/maintain/anchor_policy.h"
#include "stream/read/head_tracker.h"
#include "stream/read/rebuilt.h"
#include "stream/read/retry.h"

namespace weightpulse {
namespace {

/// The pairs of versions that still lack a merged patch, shortest span first.
std::vector<Link> plan_merge(const History& history, std::span<const uint64_t> spans,
                             uint64_t newest) {
  std::set<std::pair<uint64_t, uint64_t>> present;
  std::set<uint64_t> restarts;
  for (const StoredLink& link : history.links()) present.emplace(link.from, link.to);
  // The tensors may change at a version that was published as an anchor.
  for (const auto& [sequence, record] : history.records) {
    if (!record || record->link.from == 0) restarts.insert(sequence);
  }
  std::vector<Link> links;
  for (const uint64_t span : std::set(spans.begin(), spans.end())) {
    if (span < 2) throw InvalidArgument("a merged patch must span at least 2 versions");
    if (span >= newest) break;
    const uint64_t skipped = (history.catalog.oldest() - 1 + span - 1) / span;
    for (uint64_t from = 1 + skipped * span; from + span <= newest; from += span) {
      const bool broken = restarts.upper_bound(from) != restarts.upper_bound(from + span);
      if (!broken && from + span > history.catalog.thinned &&
          !present.contains({from, from + span}))
        links.push_back({from, from + span});
    }
  }
  return links;
}

class Merger {
 public:
  Merger(const StreamContext& context, const MergeOptions& options)
      : context_(context), options_(options) {}

  void run(const Record& head, bool force_anchor, const std::function<void(const Link&)>& added) {
    check_can_write(context_, head);
    RouteFinder routes(context_, head, newest_catalog(context_, head.stream));
    for (const Link& link : plan_merge(routes.read_all(), options_.spans, head.version.sequence)) {
      std::shared_ptr<const SpooledVersion> before;
      try {
        before = rebuild(routes, routes.record(link.start).version);
      } catch (const NeedsStart&) {
        continue;  // The version lies before the stream's first anchor.
      }
      added(add(routes, head, link.start, before.get(), routes.record(link.end)));
    }
    const Route join = routes.plan(std::nullopt, head.version);
    if (force_anchor || (join.links.size() > 1 && merge_anchor_due(head, join.cost()))) {
      added(add(routes, head, 0, nullptr, head));
    }
  }

 private:
  /// Rebuilds each version from the version rebuilt last, so a steady merge downloads no anchors.
  std::shared_ptr<const SpooledVersion> rebuild(RouteFinder& routes, const Version& version) {
    if (!last_ || last_->digest() != version.digest) {
      last_ = std::make_shared<SpooledVersion>(routes, version, last_.get(), context_.execution());
    }
    return last_;
  }

  Link add(RouteFinder& routes, const Record& head, uint64_t from, const Source* before,
           const Record& to) {
    const auto after = rebuild(routes, to.version);
    const Draft draft(context_, to.codec, before, *after, to.version.step);
    check_rebuilt(draft.summary.digest, to.version);
    if (from != 0) check_rebuilt(draft.base, routes.record(from).version);
    const uint64_t last = to.version.sequence;
    const StoredLink link = draft.send(context_.store(), from, last, from != 0 ? from : last);
    add_link(context_, head, link);
    routes.add_link(link);
    return link.summary();
  }

  const StreamContext& context_;
  const MergeOptions& options_;
  std::shared_ptr<const SpooledVersion> last_;
};

}  // namespace

std::vector<Link> merge(const std::shared_ptr<Store>& store, const MergeOptions& options) {
  const StreamContext context(store, options.stream);
  std::vector<Link> links;
  Merger(context, options).run(read_head(context), options.anchor, [&](const Link& link) {
    links.push_back(link);
  });
  return links;
}

void merge_forever(const std::shared_ptr<Store>& store, const MergeOptions& options,
                   const std::function<void(const Link&)>& added) {
  const StreamContext context(store, options.stream);
  Merger merger(context, options);
  HeadTracker tracker(context, std::nullopt);
  // A pass reads every retained record, so it waits until a whole span may be ready.
  const uint64_t span =
      options.spans.empty() ? 1 : std::max<uint64_t>(1, std::ranges::min(options.spans));
  uint64_t after = 0;
  tracker.warn_while_empty();
  repeat_forever(context, [&](Seconds wait) {
    const std::optional<Record> head = tracker.wait(after, wait);
    if (!head) return;
    merger.run(*head, options.anchor && after == 0, added ? added : [](const Link&) {});
    after = ((head->version.sequence - 1) / span + 1) * span;
  });
}

}  // namespace weightpulse
