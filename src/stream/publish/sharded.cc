#include <weightpulse/sharded.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "patch/replay.h"
#include "patch/snapshot.h"
#include "stream/publish/committer.h"
#include "stream/publish/flight.h"
#include "stream/read/route_finder.h"

namespace weightpulse {

/// Every rank takes the same path through this, since each choice rests on what all were told.
/// The snapshot advances only once a commit is known to have landed.
class ShardedPublisher::Impl {
 public:
  Impl(const std::shared_ptr<Store>& store, Ranks ranks, PublisherOptions options)
      : options_(std::move(options)), ranks_(std::move(ranks)) {
    if (!ranks_.all_gather) throw InvalidArgument("the ranks have no all_gather");
    agree("codec, secret or background setting", [&](WireWriter& out) {
      context_.emplace(store, options_.stream);
      if (ranks_.rank == 0) {
        writer_.emplace(store, options_);
        if (writer_->head()) writer_->doubt_join_cost();
      }
      background_ = options_.background.value_or(!store->is_local());
      out.fixed(background_);
      out.fixed(options_.codec);
      if (context_->keyring().encrypts())
        out.fixed(sha256(context_->keyring().derive("ranks", {})));
    });
  }

  Published publish(const std::vector<Shard>& shards, int64_t step, bool anchor) {
    const auto call = acquire(calls_);
    settle(false);
    agree("step or anchor setting", [&](WireWriter& out) {
      out.fixed(step);
      out.fixed(anchor);
    });
    plan(shards);
    const MemorySource given(views_of(shards, plan_.schema, own_ranges()));
    const CastSource own(given, schema_of_ranges(plan_.schema, own_ranges()));
    std::unique_ptr<Flight> flight = anchor || !head_ ? nullptr : draft_patch(own, step);
    if (!flight) {
      take_snapshot([&] { return copy_of(own); });
      flight = draft(nullptr, snapshot_->source(), step, next_sequence());
    }
    Published published = flight->draft()->summary;
    published.sequence = next_sequence();
    flight->start([this, draft = flight->draft()] {
      if (writer_) writer_->commit(*draft);
    });
    step_ = std::move(flight);
    if (!background_) settle(true);
    return published;
  }

  std::optional<Version> flush() {
    const auto call = acquire(calls_);
    settle(true);
    return head_ ? std::optional(head_->version) : std::nullopt;
  }

 private:
  const std::vector<Range>& own_ranges() const { return plan_.ranges[ranks_.rank]; }
  uint64_t next_sequence() const { return head_ ? head_->version.sequence + 1 : 1; }

  void agree(std::string_view what, const std::function<void(WireWriter&)>& step) const {
    const std::vector<Bytes> all = together(ranks_, step);
    const auto odd = std::ranges::adjacent_find(all, std::not_equal_to());
    if (odd != all.end())
      throw InvalidArgument(
          concat("rank ", odd - all.begin() + 1, " has another ", what, " than rank 0"));
  }

  /// Shards are described in full only when some rank's have changed.
  void plan(const std::vector<Shard>& shards) {
    Bytes description;
    const std::vector<Bytes> changed = together(ranks_, [&](WireWriter& out) {
      description = describe_shards(shards, options_.cast);
      if (description_ != description) out.fixed(true);
    });
    if (std::ranges::all_of(changed, &Bytes::empty)) return;
    ShardPlan fresh = plan_shards(ranks_.all_gather(description));
    check_keep(fresh.schema, options_.cast);
    plan_ = std::move(fresh);
    description_ = std::move(description);
    snapshot_.reset();
  }

  std::unique_ptr<Snapshot> copy_of(const Source& source) const {
    return std::make_unique<Snapshot>(source, no_ties(source.schema().size()),
                                      context_->execution());
  }

  /// Afterwards, every rank has a snapshot or none has.
  void take_snapshot(const std::function<std::unique_ptr<Snapshot>()>& make) {
    snapshot_.reset();
    std::unique_ptr<Snapshot> made;
    together(ranks_, [&](WireWriter& /*out*/) { made = make(); });
    snapshot_ = std::move(made);
  }

  std::unique_ptr<Flight> draft(const Source* before, const Source& after, int64_t step,
                                uint64_t number) {
    return std::make_unique<Flight>(*context_, ranks_, plan_, options_.codec, before, after, step,
                                    number);
  }

  /// This rank's ranges of the newest version, downloading no others.
  std::unique_ptr<Snapshot> download_own() const {
    const auto needs = [&](const std::string& name, const Cell& segment) {
      const auto own = std::ranges::equal_range(
          own_ranges(), find_tensor(plan_.schema, name).value_or(SIZE_MAX), {}, &Range::tensor);
      const uint64_t cell = segment.offset - segment.offset % kCellBytes;
      return std::ranges::any_of(own, [&](const Range& range) {
        return range.offset < cell + kCellBytes && cell < range.offset + range.size;
      });
    };
    const PatchedSource head(
        nullptr, RouteFinder(*context_, *head_).fetch(std::nullopt, head_->version, needs));
    if (head.schema() != plan_.schema)
      throw CorruptData("an anchor has other tensors than its record");
    return copy_of(RangeSource(head, own_ranges()));
  }

  /// Null if only an anchor will do. A trainer that resumes where the stream ends needs no
  /// download.
  std::unique_ptr<Flight> draft_patch(const Source& own, int64_t step) {
    const auto from_snapshot = [&] {
      auto flight = draft(&snapshot_->source(), own, step, next_sequence());
      return flight->draft()->base == head_->version.digest ? std::move(flight) : nullptr;
    };
    try {
      if (!snapshot_) {
        take_snapshot([&] {
          if (writer_) writer_->check_schema(plan_.schema);
          return copy_of(own);
        });
      }
      if (auto flight = from_snapshot()) return flight;
      take_snapshot([&] { return download_own(); });
      return from_snapshot();
    } catch (const Error& error) {
      // Ranks may fail in different ways, and must all go the same way from here.
      bool can_repair = true;
      for (const Bytes& vote : ranks_.all_gather(Bytes{is_bad_data(error)}))
        can_repair = can_repair && vote == Bytes{1};
      if (!can_repair) throw;
      context_->warn(concat(error.what(), "; publishing an anchor instead of a patch"));
      return nullptr;
    }
  }

  /// Learns what became of the last step, and looks after anchors and pruning.
  void settle(bool wait_for_upkeep) {
    if (step_ || !knows_head_) {
      knows_head_ = false;
      if (step_ && !std::exchange(in_doubt_, true)) {
        // If this throws, the next call finds out whether the commit landed all the same.
        step_->uploaded(true);
        together(ranks_, [&](WireWriter& /*out*/) { step_->finish(); });
        in_doubt_ = false;
      }
      const bool anchor_due = share_head();
      const std::unique_ptr<Flight> step = std::move(step_);
      if (step && head_ && head_->version.digest == step->draft()->summary.digest) {
        snapshot_->swap_with(step->edits(), context_->execution());
        if (!upkeep_ || upkeep_ended(false)) start_upkeep(anchor_due);
      }
    }
    if (upkeep_ && wait_for_upkeep) upkeep_ended(true);
  }

  /// Returns whether an anchor is due.
  bool share_head() {
    const Bytes message = together(ranks_, [&](WireWriter& out) {
                            if (!writer_) return;
                            if (in_doubt_) {
                              step_->abandon();
                              writer_->refresh();
                            }
                            out.fixed<uint8_t>(writer_->anchor_due() ? 1 : 0);
                            if (writer_->head()) out.sized(as_bytes(to_json(*writer_->head())));
                          }).front();
    WireReader in(message);
    const bool anchor_due = in.fixed<uint8_t>() != 0;
    if (!in.rest().empty()) head_ = parse_record(as_text(in.sized()), "the head");
    knows_head_ = true;
    in_doubt_ = false;
    return anchor_due;
  }

  void start_upkeep(bool anchor_due) {
    if (anchor_due)
      upkeep_ = draft(nullptr, snapshot_->source(), head_->version.step, head_->version.sequence);
    std::function<void()> task;
    if (writer_) task = writer_->plan_upkeep([&] { return upkeep_->draft(); });
    if (upkeep_) {
      upkeep_->start(std::move(task));
    } else if (task) {
      task();
    }
  }

  /// Rank 0's task reports its own faults, since the versions stand without it.
  bool upkeep_ended(bool wait) {
    try {
      if (!upkeep_->uploaded(wait)) return false;
    } catch (const Error& error) {
      context_->warn(concat("an anchor failed, and will be tried again: ", error.what()));
    }
    together(ranks_, [&](WireWriter& /*out*/) { upkeep_->finish(); });
    upkeep_.reset();
    return true;
  }

  const PublisherOptions options_;
  const Ranks ranks_;
  std::timed_mutex calls_;
  std::optional<StreamContext> context_;
  std::optional<Committer> writer_;  ///< Rank 0 has it.
  bool background_ = false;
  std::optional<Record> head_;
  bool knows_head_ = false;
  bool in_doubt_ = false;  ///< The last step failed, and may have been committed or not.
  std::optional<Bytes> description_;
  ShardPlan plan_;
  std::unique_ptr<Snapshot> snapshot_;
  std::unique_ptr<Flight> step_;
  std::unique_ptr<Flight> upkeep_;
};

ShardedPublisher::ShardedPublisher(const std::shared_ptr<Store>& store, Ranks ranks,
                                   PublisherOptions options)
    : impl_(std::make_unique<Impl>(store, std::move(ranks), std::move(options))) {}
ShardedPublisher::ShardedPublisher(ShardedPublisher&&) noexcept = default;
ShardedPublisher& ShardedPublisher::operator=(ShardedPublisher&&) noexcept = default;
ShardedPublisher::~ShardedPublisher() = default;

Published ShardedPublisher::publish(const std::vector<Shard>& shards, int64_t step, bool anchor) {
  return impl_->publish(shards, step, anchor);
}

std::optional<Version> ShardedPublisher::flush() { return impl_->flush(); }

}  // namespace weightpulse
