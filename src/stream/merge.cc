#include <weightpulse/stream.h>

#include "stream/draft.h"
#include "stream/forever.h"
#include "stream/maintenance.h"
#include "stream/rebuilt.h"
#include "stream/tracker.h"

namespace weightpulse {
namespace {

class Merger {
 public:
  Merger(const Ledger& ledger, const MergeOptions& options) : ledger_(ledger), options_(options) {}

  void run(const Record& head, bool force_anchor, const std::function<void(const Link&)>& added) {
    ledger_.check_can_write(head);
    Navigator navigator(ledger_, head, ledger_.newest_catalog(head.stream));
    for (const Link& link :
         plan_merge(navigator.read_all(), options_.spans, head.version.sequence)) {
      const auto before = rebuild(navigator, navigator.record(link.start).version);
      added(add(navigator, head, link.start, before.get(), navigator.record(link.end)));
    }
    const Route join = navigator.plan(std::nullopt, head.version);
    if (force_anchor || (join.edges.size() > 1 && merge_anchor_due(head, join.cost()))) {
      added(add(navigator, head, 0, nullptr, head));
    }
  }

 private:
  /// Each version starts from the one rebuilt last, so a steady merge downloads no anchors.
  std::shared_ptr<const SpooledVersion> rebuild(Navigator& navigator, const Version& version) {
    if (!last_ || last_->digest() != version.digest) {
      last_ =
          std::make_shared<SpooledVersion>(navigator, version, last_.get(), ledger_.execution());
    }
    return last_;
  }

  Link add(Navigator& navigator, const Record& head, uint64_t from, const Source* before,
           const Record& to) {
    const auto after = rebuild(navigator, to.version);
    const Draft draft(ledger_, to.codec, before, *after, to.version.step);
    check_rebuilt(draft.summary.digest, to.version);
    if (from != 0) check_rebuilt(draft.base, navigator.record(from).version);
    const uint64_t last = to.version.sequence;
    const Edge edge = draft.send(ledger_.store(), from, last, from != 0 ? from : last);
    add_shortcut(ledger_, head, edge);
    navigator.add_shortcut(edge);
    return edge.link();
  }

  const Ledger& ledger_;
  const MergeOptions& options_;
  std::shared_ptr<const SpooledVersion> last_;
};

}  // namespace

std::vector<Link> merge(const std::shared_ptr<Store>& store, const MergeOptions& options) {
  const Ledger ledger(store, options.stream);
  std::vector<Link> links;
  Merger(ledger, options).run(ledger.head(), options.anchor, [&](const Link& link) {
    links.push_back(link);
  });
  return links;
}

void merge_forever(const std::shared_ptr<Store>& store, const MergeOptions& options,
                   const std::function<void(const Link&)>& added) {
  const Ledger ledger(store, options.stream);
  Merger merger(ledger, options);
  Tracker tracker(ledger, std::nullopt);
  // A pass reads every retained record, so it waits until a whole span may be ready.
  const uint64_t span =
      options.spans.empty() ? 1 : std::max<uint64_t>(1, std::ranges::min(options.spans));
  uint64_t after = 0;
  repeat_forever(ledger, [&] {
    const std::optional<Record> head = tracker.wait(after, Tracker::kRound);
    if (!head) return;
    merger.run(*head, options.anchor && after == 0, added ? added : [](const Link&) {});
    after = ((head->version.sequence - 1) / span + 1) * span;
  });
}

}  // namespace weightpulse
