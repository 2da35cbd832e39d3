#include <set>

#include "base/text.h"
#include "group/collectives.h"
#include "patch/frozen.h"
#include "stream/publish/baseline.h"
#include "stream/publish/job.h"
#include "stream/read/rebuilt.h"

namespace weightpulse {
namespace {

// The ranks pass each other this many cells at a time, which bounds their memory.
constexpr size_t kCellsPerExchange = 8;
// A frozen snapshot keeps edits of at most about 1/kFrozenShare of the weights' size.
constexpr uint64_t kFrozenShare = 8;

/// The ranges of a new plan, read from an earlier snapshot where it has them, else from `fresh`.
class CarriedRanges final : public Source {
 public:
  CarriedRanges(const ShardPlan& plan, const Source& fresh, const ShardPlan& earlier_plan,
                const Source& earlier)
      : fresh_(fresh), earlier_(earlier) {
    schema_ = fresh.schema();
    ties_ = fresh.ties();
    for (const auto& [t, offset, size] : plan.own()) {
      std::optional<size_t>& place = places_.emplace_back();
      for (const size_t r : earlier_plan.own_of(t)) {
        if (earlier_plan.own()[r].offset == offset && earlier_plan.own()[r].size == size) place = r;
      }
    }
  }

  std::unique_ptr<Reader> reader() const override {
    return std::make_unique<CopyingReader>([this, fresh = std::shared_ptr(fresh_.reader()),
                                            earlier = std::shared_ptr(earlier_.reader())](
                                               const Cell& cell, MutableByteView out) {
      const std::optional<size_t>& place = places_[cell.tensor];
      std::ranges::copy(place ? earlier->read({*place, cell.offset, cell.size}) : fresh->read(cell),
                        out.begin());
    });
  }

 private:
  const Source& fresh_;
  const Source& earlier_;
  std::vector<std::optional<size_t>> places_;
};

/// The bytes that this rank holds of one cell of a tensor.
struct OwnPart {
  Cell cell;  ///< The whole cell.
  Cell part;
  StridedSlice bytes;

  std::pair<size_t, uint64_t> key() const { return {cell.tensor, cell.offset}; }
};

/// Whether a segment of `chain` covers both some of `part` and bytes beyond it.
bool is_straddled(const Chain& chain, const Cell& part) {
  return std::ranges::any_of(chain.patches(), [&](const Patch& patch) {
    const std::span<const Segment> found = patch.container().index().segments_in(part);
    return !found.empty() &&
           (found.front().range.offset < part.offset ||
            found.back().range.offset + found.back().range.size > part.offset + part.size);
  });
}

/// Patches the bytes of `own` through the chain, by replaying `range` from the bytes `old`.
void replay(CellReplayer& replayer, const OwnPart& own, const Cell& range, ByteView old) {
  const CellReplayer::Result result = replayer.run(range, old);
  if (result.touched)
    own.bytes.write(
        replayer.bytes_of(result).subspan(own.part.offset - range.offset, own.part.size));
}

/// Replays parts whose segments need the old bytes of a whole cell, which the ranks pool.
/// `all` are this rank's parts in order, and none of them may have been replayed yet. Collective.
void replay_pooled(Group& group, const Chain& chain, const std::vector<OwnPart>& all,
                   const std::vector<OwnPart>& straddled) {
  std::set<std::pair<size_t, uint64_t>> asked;
  const auto ask = [&](WireWriter& out) {
    for (const OwnPart& own : straddled) out.fixed(own.cell);
  };
  for (const Bytes& message : exchange_written(group, ask)) {
    for (WireReader in(message); !in.rest().empty();) {
      const auto cell = in.fixed<Cell>();
      asked.emplace(cell.tensor, cell.offset);
    }
  }
  CellReplayer replayer(chain);
  Buffer<uint8_t> scratch;
  while (!asked.empty()) {
    std::vector<std::pair<size_t, uint64_t>> batch;
    while (!asked.empty() && batch.size() < kCellsPerExchange)
      batch.push_back(asked.extract(asked.begin()).value());
    const std::vector<Bytes> messages = exchange_written(group, [&](WireWriter& out) {
      for (const auto& key : batch) {
        const auto found = std::ranges::equal_range(all, key, {}, &OwnPart::key);
        out.varint(found.empty() ? 0 : found.front().part.offset - key.second);
        out.sized(found.empty() ? ByteView() : found.front().bytes.read(scratch));
      }
    });
    std::vector<WireReader> readers(messages.begin(), messages.end());
    Bytes old(kCellBytes);
    for (const auto& key : batch) {
      for (WireReader& in : readers) {
        const uint64_t offset = in.varint();
        std::ranges::copy(in.sized(), &old[offset]);
      }
      for (const OwnPart& own : std::ranges::equal_range(straddled, key, {}, &OwnPart::key))
        replay(replayer, own, own.cell, ByteView(old).first(own.cell.size));
    }
  }
}

class SnapshotBaseline final : public Baseline {
 public:
  explicit SnapshotBaseline(bool is_on_gpus) : is_on_gpus_(is_on_gpus) {}

  const Source& source() const override { return snapshot_->source(); }
  bool is_kept() const override { return true; }
  void advance(const StreamContext& context, Edits& edits) override {
    const std::scoped_lock lock(frozen_mutex_);
    step_bytes_ = 0;
    for (const Edit& edit : edits.edits) step_bytes_ += edit.footprint();
    for (const GpuEdits::Entry& entry : edits.on_gpus.entries())
      step_bytes_ += entry.count * (sizeof(uint16_t) + entry.list.width);
    frozen_bytes_ += step_bytes_;
    if (frozen_) {
      frozen_->swap_with(edits, context.execution());
    } else {
      snapshot_->swap_with(edits, context.execution());
    }
  }

  std::shared_ptr<const Source> freeze() override {
    const std::scoped_lock lock(frozen_mutex_);
    frozen_bytes_ = 0;
    return {&frozen_.emplace(*snapshot_), [this](const Source* /*frozen*/) {
              const std::scoped_lock dropping(frozen_mutex_);
              frozen_.reset();
              thawed_.notify_all();
            }};
  }

  void bound_frozen() override {
    std::unique_lock lock(frozen_mutex_);
    if (!frozen_ || frozen_bytes_ + step_bytes_ <=
                        untied_bytes(source().schema(), source().ties()) / kFrozenShare)
      return;
    lock.unlock();
    await_thawed();
  }

  void take(const StreamContext& context, ShardPlan next, const Share& share) override {
    await_thawed();
    snapshot_.reset();
    lay_out(context, std::move(next), share);
  }

  void take_start(const StreamContext& context, ShardPlan next, const Share& share,
                  std::shared_ptr<const Source> start) override {
    await_thawed();
    snapshot_.reset();
    const ShareRanges fresh(share, next.schema, next.own());
    snapshot_ = std::make_unique<Snapshot>(RangeSource(*start, next.own()), fresh.ties(),
                                           context.execution(), fresh.gpus(), is_on_gpus_);
    set_plan(std::move(next));
  }

  /// Starts from the snapshot, or else from the trainer's own weights, so a trainer that resumed
  /// from a retained step downloads only patches. Each rank downloads only what it holds.
  void resume(const StreamContext& context, Group& group, ShardPlan next, const Share& share,
              const Record& head) override {
    await_thawed();
    lay_out(context, std::move(next), share);
    const Digest held = measure(context, group);
    if (held == head.version.digest) return;
    const size_t size = plan().ranges.size();
    std::vector<Patch> patches;
    run_with_keepalive(group, size, [&] {
      const RouteFinder::Needs needs = std::bind_front(&SnapshotBaseline::needs, this);
      patches = RouteFinder(context, head).fetch(held, head.version, size == 1 ? nullptr : needs);
    });
    const Chain chain(patches);
    if (chain.last().schema != plan().schema)
      throw CorruptData("a patch has other tensors than its record");
    // Tensors that the trainer ties now may have different contents in the head's version.
    const Ties ties =
        common_ties(plan().ties, {chain.last().crcs.begin(), chain.last().crcs.end()});
    lay_out(context, agree_on_plan(group, share, {plan().schema, ties}), share);
    patch(context, group, chain);
    check_rebuilt(measure(context, group), head.version);
  }

 private:
  void await_thawed() {
    std::unique_lock lock(frozen_mutex_);
    wait_until(thawed_, lock, [&] { return !frozen_; });
  }

  void lay_out(const StreamContext& context, ShardPlan next, const Share& share) {
    const ShareRanges fresh(share, next.schema, next.own());
    const auto copy = [&](const Source& source) {
      snapshot_ = std::make_unique<Snapshot>(source, source.ties(), context.execution(),
                                             fresh.gpus(), is_on_gpus_);
    };
    if (!snapshot_ || next.schema != plan().schema) {
      snapshot_.reset();
      copy(fresh);
    } else if (next.own() != plan().own()) {
      copy(CarriedRanges(next, fresh, plan(), source()));
    }
    set_plan(std::move(next));
  }

  Digest measure(const StreamContext& context, Group& group) const {
    return joint_digest(group, plan(), scan_crcs(source(), context.execution()));
  }

  bool needs(const std::string& name, const Cell& segment) const {
    const std::optional<size_t> t = find_tensor(plan().schema, name);
    const uint64_t cell = segment.offset - segment.offset % kCellBytes;
    return t && std::ranges::any_of(plan().own_of(*t), [&](size_t r) {
             const Range& range = plan().own()[r];
             return range.offset < cell + kCellBytes && cell < range.offset + range.size;
           });
  }

  void patch(const StreamContext& context, Group& group, const Chain& chain) const {
    const bool has_base = chain.first().base.has_value();
    std::vector<OwnPart> all;
    std::vector<OwnPart> pooled;
    std::vector<OwnPart> alone;
    std::vector<Cell> replayed;
    for (const Cell& flat : cells_of(source().schema(), source().ties())) {
      const Range& range = plan().own()[flat.tensor];
      const Cell part = {range.tensor, range.offset + flat.offset, flat.size};
      const uint64_t start = part.offset - part.offset % kCellBytes;
      const Cell cell = {
          part.tensor, start,
          std::min<uint64_t>(kCellBytes, plan().schema[part.tensor].bytes() - start)};
      all.push_back({cell, part, snapshot_->source().slice(flat)});
      const bool needs_cell = is_straddled(chain, part);
      (needs_cell && has_base ? pooled : alone).push_back(all.back());
      if (!needs_cell || !has_base) replayed.push_back(needs_cell ? cell : part);
    }
    replay_pooled(group, chain, all, pooled);
    for_each_cell(replayed, context.execution(), "rebuilding", [&] {
      return [&, replayer = CellReplayer(chain), scratch = Buffer<uint8_t>()](size_t i) mutable {
        replay(replayer, alone[i], replayed[i],
               has_base ? alone[i].bytes.read(scratch) : ByteView());
      };
    });
  }

  bool is_on_gpus_;
  std::unique_ptr<Snapshot> snapshot_;
  std::mutex frozen_mutex_;  ///< Guards the members below.
  std::condition_variable thawed_;
  std::optional<FrozenSnapshot> frozen_;
  uint64_t step_bytes_ = 0;    ///< The size of the last step's edits.
  uint64_t frozen_bytes_ = 0;  ///< The size of all edits since `freeze`.
};

}  // namespace

std::unique_ptr<Baseline> snapshot_baseline(bool is_on_gpus) {
  return std::make_unique<SnapshotBaseline>(is_on_gpus);
}

}  // namespace weightpulse
