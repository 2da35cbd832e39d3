#pragma once

#include "cuda/regions.h"

/// The kernels that go between changes and the entropy coder's keys and values. For the relative
/// codec, one block walks the bytes a *tile* at a time, and counts the members of each class.
namespace weightpulse::gpu {

inline constexpr uint32_t kThreadLanes = 32;
inline constexpr uint32_t kTileLanes = kThreads * kThreadLanes;

/// The classes of one thread's lanes. Bit `i` of plane `j` is bit `j` of the class of lane `i`.
struct alignas(kChunkBytes) ClassPlanes {
  uint32_t bits[4];

  template <typename T>
  WEIGHTPULSE_DEVICE static ClassPlanes of(const Region& lanes, uint32_t first,
                                           kernels::ClassRule rule) {
    constexpr uint32_t kChunkLanes = kChunkBytes / sizeof(T);
    constexpr uint32_t kChunks = kThreadLanes / kChunkLanes;
    const uint32_t at = first * sizeof(T);
    if (at >= lanes.extent) return {};
    const bool is_plain =
        at + kChunks * kChunkBytes <= lanes.extent && is_aligned(lanes.data, kChunkBytes);
    Chunk chunks[kChunks];
    WEIGHTPULSE_UNROLL
    for (uint32_t i = 0; i < kChunks; ++i)
      chunks[i] = is_plain ? as<Chunk>(lanes.data + at)[i] : get_chunk(lanes, at + i * kChunkBytes);
    // Lane `i` goes to nibble `i / 4` of word `i % 4`, so that the planes come out in order.
    uint32_t nibbles[4] = {};
    WEIGHTPULSE_UNROLL
    for (uint32_t i = 0; i < kThreadLanes; ++i) {
      const T lane = chunks[i / kChunkLanes].template lane<T>(i % kChunkLanes);
      nibbles[i % 4] |= kernels::class_of(lane, rule) << (i / 4 * 4);
    }
    ClassPlanes planes = {};
    WEIGHTPULSE_UNROLL
    for (uint32_t i = 0; i < 16; ++i)
      planes.bits[i / 4] |= (nibbles[i % 4] >> (i / 4) & 0x11111111) << (i % 4);
    return planes;
  }

  WEIGHTPULSE_DEVICE uint32_t members(uint32_t c) const {
    uint32_t mask = ~0U;
    WEIGHTPULSE_UNROLL
    for (uint32_t j = 0; j < 4; ++j) mask &= bits[j] ^ ((c >> j & 1) - 1);
    return mask;
  }
};

/// Finds the ordinal of a lane in one tile, and the reverse. It lies in shared memory.
class TileClasses {
 public:
  /// Moves on to the tile that starts at lane `first`. Tiles must come in order, from the first.
  template <typename T>
  WEIGHTPULSE_DEVICE void read(const Region& lanes, uint32_t first, kernels::ClassRule rule) {
    each_thread([&](uint32_t me) {
      planes_[me] = ClassPlanes::of<T>(lanes, first + me * kThreadLanes, rule);
      if (me < kernels::kClasses) before_[0][me] = first == 0 ? 0 : before_[kGroups][me];
    });
    each_thread([&](uint32_t me) {
      const uint32_t group = me / kernels::kClasses;
      const uint32_t c = me % kernels::kClasses;
      before_[group + 1][c] = members_from(group * kGroupThreads, (group + 1) * kGroupThreads, c);
    });
    each_thread([&](uint32_t c) {
      if (c >= kernels::kClasses) return;
      for (uint32_t group = 0; group < kGroups; ++group) before_[group + 1][c] += before_[group][c];
    });
  }

  /// How many members a class has up to the end of the tile. Lanes past the data count too.
  WEIGHTPULSE_DEVICE uint32_t members(uint32_t c) const { return before_[kGroups][c]; }

  WEIGHTPULSE_DEVICE uint32_t ordinal_of(uint32_t lane, uint32_t c) const {
    const uint32_t thread = lane / kThreadLanes;
    const uint32_t group = thread / kGroupThreads;
    return before_[group][c] + members_from(group * kGroupThreads, thread, c) +
           count_ones(planes_[thread].members(c) & ((1U << lane % kThreadLanes) - 1));
  }

  WEIGHTPULSE_DEVICE uint32_t lane_of(uint32_t ordinal, uint32_t c) const {
    const uint32_t group = last_up_to(ordinal, kGroups, [&](uint32_t i) { return before_[i][c]; });
    ordinal -= before_[group][c];
    for (uint32_t thread = group * kGroupThreads;; ++thread) {
      const uint32_t members = planes_[thread].members(c);
      if (ordinal < count_ones(members))
        return thread * kThreadLanes + select_bit(members, ordinal);
      ordinal -= count_ones(members);
    }
  }

 private:
  static constexpr uint32_t kGroups = kThreads / kernels::kClasses;
  static constexpr uint32_t kGroupThreads = kThreads / kGroups;

  WEIGHTPULSE_DEVICE uint32_t members_from(uint32_t thread, uint32_t end, uint32_t c) const {
    uint32_t count = 0;
    for (; thread < end; ++thread) count += count_ones(planes_[thread].members(c));
    return count;
  }

  ClassPlanes planes_[kThreads];
  /// The members of each class before each group of threads, earlier tiles included.
  uint32_t before_[kGroups + 1][kernels::kClasses];
};

struct ListKernel {
  struct Shared {
    TileClasses classes;
    Region held;
    kernels::ClassRule rule;
  };
  static constexpr uint32_t kBlocksPerTask = 1;
  static constexpr uint32_t kBlocksPerProcessor = 3;

  WEIGHTPULSE_DEVICE void operator()(ListTask& task, uint32_t /*block*/, Shared& shared) const {
    with_lane(task.list.width, [&](auto zero) { run<decltype(zero)>(task, shared); });
  }

  template <typename T>
  WEIGHTPULSE_DEVICE static void run(ListTask& result, Shared& shared) {
    const ListTask task = result;
    const uint32_t lanes = task.size / sizeof(T);
    const auto held_at = [&](size_t lane) { return get<T>(task.held + lane * sizeof(T)); };
    PerThread<uint32_t> next;
    each_thread([&](uint32_t me) {
      next[me] = me;
      if (me != 0 || task.listing != Listing::kSteps) return;
      shared.held = dense_region(task.held, task.size, sizeof(T));
      shared.rule = kernels::choose_rule(lanes, task.rule.exponent_bits, held_at);
      result.rule.top = shared.rule.top;
    });
    for (uint32_t first = 0; first < lanes; first += kTileLanes) {
      if (task.listing == Listing::kSteps) shared.classes.read<T>(shared.held, first, shared.rule);
      const uint32_t block = first / ChangeList::kBlockLanes;
      const uint32_t end = ends_of(task.list)[block];
      each_thread([&](uint32_t me) {
        for (uint32_t& i = next[me]; i < end; i += kThreads) {
          const uint32_t lane = block * ChangeList::kBlockLanes + positions_of(task.list)[i];
          if (lane >= first + kTileLanes) break;
          const T old = held_at(lane);
          T value = values_of<T>(task.list)[i];
          uint32_t key = lane;
          if (task.listing == Listing::kDifferences) value -= old;
          if (task.listing == Listing::kSteps) {
            const uint32_t c = kernels::class_of(old, shared.rule);
            key = c << kClassShift | shared.classes.ordinal_of(lane - first, c);
            value = kernels::step_between(old, value);
          }
          task.keys[i] = key;
          as<T>(task.values)[i] = value;
        }
      });
    }
  }
};

struct ApplyKernel {
  struct Shared {
    TileClasses classes;
    Region bytes;
  };
  static constexpr uint32_t kBlocksPerTask = 1;
  static constexpr uint32_t kBlocksPerProcessor = 3;

  WEIGHTPULSE_DEVICE void operator()(ApplyTask& result, uint32_t /*block*/, Shared& shared) const {
    const ApplyTask task = result;
    with_lane(task.width, [&](auto zero) {
      if (task.listing == Listing::kSteps) {
        take_steps<decltype(zero)>(task, result.has_stray, shared);
      } else {
        write_values<decltype(zero)>(task);
      }
    });
  }

  template <typename T>
  WEIGHTPULSE_DEVICE static void write_values(const ApplyTask& task) {
    each_thread([&](uint32_t me) {
      for (uint32_t i = me; i < task.count; i += kThreads) {
        uint8_t* lane = task.bytes + task.keys[i] * sizeof(T);
        const T old = task.listing == Listing::kDifferences ? get<T>(lane) : T{0};
        set<T>(lane, old + as<T>(task.values)[i]);
      }
    });
  }

  /// Sixteen threads share each class's keys, and each thread takes every sixteenth key.
  template <typename T>
  WEIGHTPULSE_DEVICE static void take_steps(const ApplyTask& task, bool& has_stray,
                                            Shared& shared) {
    constexpr uint32_t kSharers = kThreads / kernels::kClasses;
    constexpr uint32_t kNone = UINT32_MAX;
    struct Cursor {
      uint32_t i;
      uint32_t ordinal;
    };
    const auto cursor_at = [&](uint32_t i, uint32_t c) -> Cursor {
      const bool is_member = i < task.count && task.keys[i] >> kClassShift == c;
      return {i, is_member ? task.keys[i] - (c << kClassShift) : kNone};
    };
    PerThread<Cursor> cursors;
    each_thread([&](uint32_t me) {
      const uint32_t c = me / kSharers;
      const uint32_t earlier = last_up_to(c, task.count + 1, [&](uint32_t count) {
        return count == 0 ? 0 : (task.keys[count - 1] >> kClassShift) + 1;
      });
      cursors[me] = cursor_at(earlier + me % kSharers, c);
      if (me == 0) shared.bytes = dense_region(task.bytes, task.size, sizeof(T));
    });
    const uint32_t lanes = task.size / sizeof(T);
    for (uint32_t first = 0; first < lanes; first += kTileLanes) {
      shared.classes.read<T>(shared.bytes, first, task.rule);
      each_thread([&](uint32_t me) {
        const uint32_t c = me / kSharers;
        for (Cursor& at = cursors[me]; at.ordinal < shared.classes.members(c);) {
          const Cursor next = cursor_at(at.i + kSharers, c);
          const T step = as<T>(task.values)[at.i];
          const uint32_t lane = first + shared.classes.lane_of(at.ordinal, c);
          if (lane >= lanes) break;
          uint8_t* place = task.bytes + lane * sizeof(T);
          set(place, kernels::take_step(get<T>(place), step));
          at = next;
        }
      });
    }
    each_thread([&](uint32_t me) {
      if (cursors[me].ordinal != kNone) has_stray = true;
    });
  }
};

}  // namespace weightpulse::gpu
