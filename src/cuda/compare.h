#pragma once

#include "cuda/regions.h"
#include "kernels/crc.h"

/// The kernel for a CompareTask. One block walks the region in *rounds* of 32 KiB. First its
/// threads read neighbouring chunks of both sides, hash the new ones and mark the lanes that
/// differ. Then each thread takes one marked lane, so that the changes are shared out evenly.
namespace weightpulse::gpu {

/// A *sweep*: the bytes that a block's threads read side by side, one chunk each.
inline constexpr uint32_t kSweepBytes = kThreads * kChunkBytes;
inline constexpr uint32_t kSweeps = 8;
inline constexpr uint32_t kRoundBytes = kSweeps * kSweepBytes;

/// Multiplies remainders by a constant, four bits at a time. A row fills every bank of shared
/// memory once, so threads that look up different values do not wait for each other.
struct Multiplier {
  uint64_t rows[16][16];

  void set(uint64_t factor) {
    for (uint64_t i = 0; i < 256; ++i)
      rows[i / 16][i % 16] = crc::multiply(i % 16 << (i / 16 * 4), factor);
  }

  WEIGHTPULSE_DEVICE uint64_t operator()(uint64_t value) const {
    uint64_t product = 0;
    WEIGHTPULSE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      // Each byte of `offsets` is a nibble times 8, which is a byte offset into a row.
      const auto bits = static_cast<uint32_t>(value >> (32 * half));
      const uint32_t offsets[2] = {bits << 3 & 0x78787878, bits >> 1 & 0x78787878};
      WEIGHTPULSE_UNROLL
      for (uint32_t k = 0; k < 8; ++k)
        product ^= *as<uint64_t>(as<uint8_t>(rows[8 * half + k]) + byte_of(offsets[k % 2], k / 2));
    }
    return product;
  }
};

struct CrcTables {
  Multiplier next_sweep;
  Multiplier next_round;
  /// Multiplying some bits by `followed_by[n]` gives the remainder of those bits and n zero bytes.
  uint64_t followed_by[kRoundBytes];
  /// Multiplying a remainder by `without[n]` takes n zero bytes off the end of its message.
  uint64_t without[kRoundBytes];

  void compute() {
    next_sweep.set(crc::x_to_the(8 * kSweepBytes));
    next_round.set(crc::x_to_the(8 * kRoundBytes));
    followed_by[0] = crc::x_to_the(64);
    without[0] = crc::kOne;
    uint64_t back = crc::kOne;
    for (int bit = 0; bit < 8; ++bit) back = crc::multiply(crc::kInverseOfX, back);
    for (uint32_t n = 1; n < kRoundBytes; ++n) {
      followed_by[n] = crc::multiply(crc::x_to_the(8), followed_by[n - 1]);
      without[n] = crc::multiply(back, without[n - 1]);
    }
  }
};

struct CompareShared {
  CompareTask task;
  Region fresh;
  Multiplier next_sweep;
  Multiplier next_round;
  /// For each chunk of the round, a bit for each lane that belongs in the list.
  alignas(kChunkBytes) uint16_t marks[kSweeps * kThreads];
  /// The number of marks before each stretch of kSweeps chunks.
  uint32_t marks_before[kThreads];
  uint64_t sums[3][kThreads];
};

/// One block's work on one task, whose lanes are of type T.
template <typename T, Narrowing kNarrowing>
class Comparison {
 public:
  WEIGHTPULSE_DEVICE Comparison(const CrcTables& tables, CompareShared& shared)
      : tables_(tables), shared_(shared), task_(shared.task) {}

  WEIGHTPULSE_DEVICE void run(CompareTask& result) {
    const bool is_plain = task_.held.is_dense && is_aligned(task_.held.data, kChunkBytes) &&
                          is_aligned(shared_.fresh.data, kChunkBytes);
    uint32_t start = 0;
    for (; start < task_.held.extent; start += kRoundBytes) {
      if (is_plain && start + kRoundBytes <= task_.held.extent) {
        each_thread([&](uint32_t me) { read_plain(me, start); });
      } else {
        each_thread([&](uint32_t me) { read_any(me, start); });
      }
      if (task_.fresh != nullptr && !task_.only_hashes) list_changes(start);
    }
    finish(start - task_.held.extent, result);
  }

 private:
  static constexpr uint32_t kChunkLanes = kChunkBytes / sizeof(T);

  struct Sums {
    uint64_t halves[2];  ///< Running hashes of the first and last 8 bytes of the thread's chunks.
    uint64_t flips;      ///< The remainder of the thread's changes, up to the end of the round.
    uint32_t changed;
  };

  WEIGHTPULSE_DEVICE void read_plain(uint32_t me, uint32_t start) {
    constexpr uint32_t kAtOnce = kNarrowing == Narrowing::kNone ? 4 : 2;
    constexpr uint32_t kWider = kNarrowing == Narrowing::kNone ? 1 : 2;
    const Chunk* held = as<Chunk>(task_.held.data + start) + me;
    const Chunk* fresh = as<Chunk>(shared_.fresh.data + kWider * start) + kWider * me;
    WEIGHTPULSE_NO_UNROLL
    for (uint32_t first = 0; first < kSweeps; first += kAtOnce) {
      Chunk olds[kAtOnce];
      Chunk news[kAtOnce];
      WEIGHTPULSE_UNROLL
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Chunk* from = fresh + (first + i) * kWider * kThreads;
        news[i] = kNarrowing == Narrowing::kNone
                      ? load_global(from)
                      : narrow(load_global(from), load_global(from + 1), kNarrowing);
        olds[i] = load_global(held + (first + i) * kThreads);
      }
      WEIGHTPULSE_UNROLL
      for (uint32_t i = 0; i < kAtOnce; ++i) take(me, first + i, olds[i], news[i]);
    }
  }

  WEIGHTPULSE_DEVICE void read_any(uint32_t me, uint32_t start) {
    WEIGHTPULSE_NO_UNROLL
    for (uint32_t sweep = 0; sweep < kSweeps; ++sweep) {
      const uint32_t at = start + sweep * kSweepBytes + me * kChunkBytes;
      if (at - me * kChunkBytes >= task_.held.extent) {
        shared_.marks[sweep * kThreads + me] = 0;
        continue;
      }
      const Chunk fresh = get_narrowed(shared_.fresh, at, kNarrowing);
      take(me, sweep, task_.fresh != nullptr ? get_chunk(task_.held, at) : fresh, fresh);
    }
  }

  WEIGHTPULSE_DEVICE void take(uint32_t me, uint32_t sweep, const Chunk& old, const Chunk& fresh) {
    WEIGHTPULSE_UNROLL
    for (uint32_t half = 0; half < 2; ++half) {
      uint64_t& sum = sums_[me].halves[half];
      sum = shared_.next_sweep(sum) ^
            (fresh.words[2 * half] | uint64_t{fresh.words[2 * half + 1]} << 32);
    }
    uint32_t marks = differing_lanes(old, fresh);
    if (sizeof(T) == 4 && task_.lists_whole_elements) marks |= (marks & 5) << 1 | (marks >> 1 & 5);
    shared_.marks[sweep * kThreads + me] = marks;
  }

  WEIGHTPULSE_DEVICE static uint32_t differing_lanes(const Chunk& old, const Chunk& fresh) {
    constexpr uint32_t kWordLanes = 4 / sizeof(T);
    // The top bit of each lane, and a factor that moves those bits to the top of the word.
    constexpr uint32_t kTops = sizeof(T) == 1 ? 0x80808080 : sizeof(T) == 2 ? 0x80008000 : 1U << 31;
    constexpr uint32_t kGather = sizeof(T) == 1 ? 0x00204081 : sizeof(T) == 2 ? 0x8001 : 1;
    uint32_t marks = 0;
    WEIGHTPULSE_UNROLL
    for (int i = 3; i >= 0; --i) {
      const uint32_t flips = old.words[i] ^ fresh.words[i];
      const uint32_t tops = (((flips & ~kTops) + ~kTops) | flips) & kTops;
      marks = marks << kWordLanes | tops * kGather >> (32 - kWordLanes);
    }
    return marks;
  }

  WEIGHTPULSE_DEVICE const uint32_t* mark_words(uint32_t stretch) const {
    return as<uint32_t>(&shared_.marks[stretch * kSweeps]);
  }

  WEIGHTPULSE_DEVICE void list_changes(uint32_t start) {
    const uint32_t found = exclusive_sum(shared_.marks_before, [&](uint32_t me) {
      uint32_t count = 0;
      WEIGHTPULSE_UNROLL
      for (uint32_t i = 0; i < kSweeps / 2; ++i) count += count_ones(mark_words(me)[i]);
      return count;
    });
    each_thread([&](uint32_t me) {
      sums_[me].flips = shared_.next_round(sums_[me].flips);
      for (uint32_t i = me; i < found; i += kThreads) list_change(me, start, i);
      if (me == 0 && task_.list.room != 0)
        ends_of(task_.list)[start / sizeof(T) / ChangeList::kBlockLanes] = count_ + found;
    });
    count_ += found;
  }

  /// The lane of the round that has `earlier` marked lanes before it.
  WEIGHTPULSE_DEVICE uint32_t marked_lane(uint32_t earlier) const {
    const uint32_t stretch =
        last_up_to(earlier, kThreads, [&](uint32_t i) { return shared_.marks_before[i]; });
    earlier -= shared_.marks_before[stretch];
    const uint32_t* words = mark_words(stretch);
    uint32_t word = 0;
    while (count_ones(words[word]) <= earlier) earlier -= count_ones(words[word++]);
    const uint32_t bit = select_bit(words[word], earlier);
    return (stretch * kSweeps + 2 * word + bit / 16) * kChunkLanes + bit % 16;
  }

  /// Reads the lane again. If it has changed since it was hashed, the base digest comes out wrong.
  WEIGHTPULSE_DEVICE void list_change(uint32_t me, uint32_t start, uint32_t i) {
    const uint32_t lane = marked_lane(i);
    const uint32_t at = start + lane * sizeof(T);
    const T fresh = kNarrowing == Narrowing::kNone
                        ? get<T>(task_.fresh + at)
                        : narrow(get<uint32_t>(task_.fresh + 2 * at), kNarrowing);
    const T flips = fresh ^ get<T>(address(task_.held, at));
    if (const ChangeList& list = task_.list; count_ + i < list.room) {
      positions_of(list)[count_ + i] = at / sizeof(T) % ChangeList::kBlockLanes;
      values_of<T>(list)[count_ + i] = fresh;
    }
    uint64_t power = tables_.followed_by[kRoundBytes - (lane + 1) * sizeof(T)];
    WEIGHTPULSE_UNROLL
    for (int bit = 8 * sizeof(T) - 1; bit >= 0; --bit, power = crc::times_x(power))
      if ((flips >> bit & 1) != 0) sums_[me].flips ^= power;
    sums_[me].changed += changed_elements(lane, flips);
  }

  /// An element of several lanes is counted once, at its first marked lane.
  WEIGHTPULSE_DEVICE uint32_t changed_elements(uint32_t lane, T flips) const {
    if (task_.element_bits == 4) return (flips % 16 != 0 ? 1 : 0) + (flips / 16 != 0 ? 1 : 0);
    const uint32_t within = lane & (task_.element_bits / (8 * sizeof(T)) - 1);
    const uint32_t marks = shared_.marks[lane / kChunkLanes] >> (lane % kChunkLanes - within);
    return (marks & ((1U << within) - 1)) == 0 ? 1 : 0;
  }

  /// The last round reached `padding` bytes beyond the region. Only the padding within the last
  /// sweep was hashed.
  WEIGHTPULSE_DEVICE void finish(uint32_t padding, CompareTask& result) {
    each_thread([&](uint32_t me) {
      const uint64_t* factors = &tables_.followed_by[kSweepBytes - (me + 1) * kChunkBytes];
      shared_.sums[0][me] = crc::multiply(sums_[me].halves[0], factors[8]) ^
                            crc::multiply(sums_[me].halves[1], factors[0]);
      shared_.sums[1][me] = sums_[me].flips;
      shared_.sums[2][me] = sums_[me].changed;
    });
    each_thread([&](uint32_t me) {
      if (me != 0) return;
      uint64_t hashed = 0;
      uint64_t flips = 0;
      uint64_t changed = 0;
      for (uint32_t i = 0; i < kThreads; ++i) {
        hashed ^= shared_.sums[0][i];
        flips ^= shared_.sums[1][i];
        changed += shared_.sums[2][i];
      }
      result.count = count_;
      result.changed = changed;
      result.after = crc::multiply(tables_.without[padding % kSweepBytes], hashed);
      result.before = result.after ^ crc::multiply(tables_.without[padding], flips);
    });
  }

  const CrcTables& tables_;
  CompareShared& shared_;
  const CompareTask& task_;
  PerThread<Sums> sums_;
  uint32_t count_ = 0;
};

struct CompareKernel {
  using Shared = CompareShared;
  static constexpr uint32_t kBlocksPerTask = 1;
  static constexpr uint32_t kBlocksPerProcessor = 4;

  const CrcTables* tables;

  WEIGHTPULSE_DEVICE void operator()(CompareTask& task, uint32_t /*block*/, Shared& shared) const {
    each_thread([&](uint32_t me) {
      shared.next_sweep.rows[me / 16][me % 16] = tables->next_sweep.rows[me / 16][me % 16];
      shared.next_round.rows[me / 16][me % 16] = tables->next_round.rows[me / 16][me % 16];
      if (me != 0) return;
      shared.task = task;
      shared.fresh = fresh_region(task);
    });
    if (shared.task.narrowing == Narrowing::kToBf16) {
      Comparison<uint16_t, Narrowing::kToBf16>(*tables, shared).run(task);
    } else if (shared.task.narrowing == Narrowing::kToF16) {
      Comparison<uint16_t, Narrowing::kToF16>(*tables, shared).run(task);
    } else {
      with_lane(shared.task.list.width, [&](auto zero) {
        Comparison<decltype(zero), Narrowing::kNone>(*tables, shared).run(task);
      });
    }
  }

  WEIGHTPULSE_DEVICE static Region fresh_region(const CompareTask& task) {
    if (task.fresh == nullptr) return task.held;
    if (task.narrowing == Narrowing::kNone) return laid_out_at(task.fresh, task.held);
    return dense_region(task.fresh, 2 * task.held.extent, 4);
  }
};

}  // namespace weightpulse::gpu
