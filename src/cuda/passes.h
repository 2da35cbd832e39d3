#pragma once

#include "cuda/regions.h"

/// The functors that Thrust runs, one index to a thread. Each task is cut into *words*. A first
/// pass counts and hashes each word alone. Running totals over those then tell every thread where
/// its changes belong in a list, or which word holds the change that it was given.
namespace weightpulse::gpu {

inline constexpr uint32_t kWordBytes = 512;

/// What is counted for each word. Each has a plane of `Batch::counts`, and so has each class.
enum Plane : uint32_t { kListedLanes, kChangedElements, kFirstClass };
inline constexpr uint32_t kPlanes = kFirstClass + kernels::kClasses;

constexpr uint32_t words_of(const Task& task) {
  return (task.held.size + kWordBytes - 1) / kWordBytes;
}

/// The last index below `count` whose `value` is at most `wanted`. Values rise, from one that is.
template <typename Value>
constexpr uint32_t last_up_to(uint32_t wanted, uint32_t count, const Value& value) {
  uint32_t low = 0;
  while (count > 1) {
    const uint32_t half = count / 2;
    if (value(low + half) <= wanted) low += half;
    count -= half;
  }
  return low;
}

/// Everything that it points to is on the GPU.
struct Batch {
  Task* tasks;
  uint32_t task_count;
  uint32_t words;
  uint32_t planes;
  const CrcTables* crc;
  uint32_t* counts;
  /// What each word, and later each change, adds to its task's remainder.
  uint64_t* terms;
  uint32_t* keys;
  uint8_t* values;
  uint32_t* kept_positions;  ///< Null if nothing is kept.
  uint8_t* kept_values;

  constexpr Task& task_of_word(uint32_t word) const {
    return tasks[last_up_to(word, task_count, [this](uint32_t t) { return tasks[t].first_word; })];
  }
  constexpr Task& task_of_change(uint32_t i) const {
    return tasks[last_up_to(i, task_count, [this](uint32_t t) { return tasks[t].first_change; })];
  }
  /// Once `counts` holds running totals: the sum over the first `count` words of a task.
  constexpr uint32_t total(uint32_t plane, const Task& task, uint32_t count) const {
    const uint32_t* first = counts + plane * words + task.first_word;
    return first[count] - first[0];
  }
  /// The same for `terms`.
  constexpr uint64_t sum(uint32_t first, uint32_t count) const {
    return terms[first + count] ^ terms[first];
  }

  /// Notes change `i` for HashChange, and keeps it.
  constexpr void record(const Task& task, uint32_t i, uint32_t lane, uint32_t old,
                        uint32_t fresh) const {
    terms[i] = uint64_t{lane} << 32 | (old ^ fresh);
    if (kept_positions == nullptr) return;
    kept_positions[i] = lane;
    set(kept_values + value_offset(task, i), task.width, fresh);
  }
  static constexpr uint32_t value_offset(const Task& task, uint32_t i) {
    return task.first_value + (i - task.first_change) * task.width;
  }
};

constexpr uint64_t field_of(uint64_t chunk, uint32_t shift, uint32_t bits) {
  return chunk >> shift << (64 - bits) >> (64 - bits);
}

constexpr uint32_t nonzero_fields(uint64_t chunk, uint32_t bits) {
  uint32_t count = 0;
  for (uint32_t shift = 0; shift < 64; shift += bits)
    count += field_of(chunk, shift, bits) != 0 ? 1 : 0;
  return count;
}

/// A lane is listed if anything differs in the field of this many bits that it lies in.
constexpr uint32_t listed_bits(const Task& task) {
  return task.listing == Listing::kNewBits && task.element_bits == 64 ? 64 : 8 * task.width;
}

/// The members of each class within a word, packed so that they stay in registers.
class ClassCounts {
 public:
  template <typename T>
  constexpr void add(uint64_t chunk, uint32_t size, kernels::ClassRule rule) {
    uint64_t nibbles = 0;
    for (uint32_t at = 0; at < size; at += sizeof(T))
      nibbles += uint64_t{1} << (4 * kernels::class_of(static_cast<T>(chunk >> (8 * at)), rule));
    for (uint32_t k = 0; k < 4; ++k) packed_[k] += nibbles >> (4 * k) & 0x000F000F000F000F;
  }
  constexpr uint32_t operator[](uint32_t c) const {
    const uint64_t even = c % 4 == 0 ? packed_[0] : packed_[2];
    const uint64_t odd = c % 4 == 1 ? packed_[1] : packed_[3];
    return field_of(c % 2 == 0 ? even : odd, 16 * (c / 4), 16);
  }

 private:
  uint64_t packed_[4] = {};
};

/// For each task.
struct ChooseRule : Batch {
  constexpr void operator()(uint32_t t) const {
    Task& task = tasks[t];
    if (task.listing != Listing::kSteps) return;
    task.rule = kernels::with_lane_type(task.width, [&](auto zero) {
      return kernels::choose_rule(
          task.held.size / sizeof(zero), task.rule.exponent_bits, [&](size_t lane) {
            return static_cast<decltype(zero)>(get(task.held, lane * sizeof(zero), sizeof(zero)));
          });
    });
  }
};

/// For each word: hashes the newest bytes that there are, and counts.
struct Survey : Batch {
  constexpr void operator()(uint32_t word) const {
    const Task task = task_of_word(word);
    kernels::with_lane_type(task.width, [&](auto zero) { run<decltype(zero)>(task, word); });
  }

  template <typename T>
  constexpr void run(const Task& task, uint32_t word) const {
    uint32_t at = (word - task.first_word) * kWordBytes;
    const uint32_t end = smaller(at + kWordBytes, task.held.size);
    uint32_t fields = 0;
    uint32_t elements = 0;
    uint64_t term = 0;
    ClassCounts members;
    while (at < end) {
      uint64_t remainder = 0;
      for (const uint32_t run_end = at + run_from(task.held, at, end - at); at < run_end;) {
        const uint32_t size = smaller(kChunkBytes, run_end - at);
        const uint64_t old = get(task.held, at, size);
        const uint64_t fresh = task.fresh != nullptr ? get_fresh(task, at, size) : old;
        remainder = crc->extend(remainder, fresh, size);
        if (task.listing == Listing::kSteps) members.add<T>(old, size, task.rule);
        if (old != fresh) {
          fields += nonzero_fields(old ^ fresh, listed_bits(task));
          elements += nonzero_fields(old ^ fresh, task.element_bits);
        }
        at += size;
      }
      term ^= crc->append_zeros(remainder, bytes_after(task.held, at - 1));
    }
    terms[word] = term;
    counts[kListedLanes * words + word] = fields * (listed_bits(task) / (8 * sizeof(T)));
    counts[kChangedElements * words + word] = elements;
    for (uint32_t p = kFirstClass; p < planes; ++p)
      counts[p * words + word] = members[p - kFirstClass];
  }
};

/// For each task, once the survey's results are running totals.
struct Summarise : Batch {
  constexpr void operator()(uint32_t t) const {
    Task& task = tasks[t];
    task.before = task.after = sum(task.first_word, words_of(task));
    if (task.fresh == nullptr) return;
    task.count = total(kListedLanes, task, words_of(task));
    task.changed = total(kChangedElements, task, words_of(task));
  }
};

/// For each word: lists its changes.
struct List : Batch {
  constexpr void operator()(uint32_t word) const {
    Task& task = task_of_word(word);
    if (task.count == 0) return;
    const bool is_sound = kernels::with_lane_type(
        task.width, [&](auto zero) { return run<decltype(zero)>(task, word - task.first_word); });
    if (!is_sound) task.outcome = Outcome::kUnsound;
  }

  template <typename T>
  constexpr bool run(const Task& task, uint32_t word) const {
    uint32_t next = task.first_change + total(kListedLanes, task, word);
    const uint32_t last = task.first_change + total(kListedLanes, task, word + 1);
    const uint32_t end = smaller((word + 1) * kWordBytes, task.held.size);
    const uint32_t bits = listed_bits(task);
    ClassCounts members;
    for (uint32_t at = word * kWordBytes; at < end && next < last; at += kChunkBytes) {
      const uint32_t size = smaller(kChunkBytes, end - at);
      const uint64_t olds = get(task.held, at, size);
      const uint64_t flips = olds ^ get_fresh(task, at, size);
      for (uint32_t i = 0; flips != 0 && i < size && next < last; i += sizeof(T)) {
        if (field_of(flips, 8 * i / bits * bits, bits) == 0) continue;
        const auto old = static_cast<T>(olds >> (8 * i));
        const auto fresh = static_cast<T>((olds ^ flips) >> (8 * i));
        const uint32_t lane = (at + i) / sizeof(T);
        uint32_t key = lane;
        uint32_t value = task.listing == Listing::kDifferences ? fresh - old : fresh;
        if (task.listing == Listing::kSteps) {
          const uint32_t c = kernels::class_of(old, task.rule);
          ClassCounts earlier = members;
          earlier.add<T>(olds, i, task.rule);
          key = c << kClassShift | (total(kFirstClass + c, task, word) + earlier[c]);
          value = kernels::step_between(old, fresh);
        }
        keys[next] = key;
        set(values + value_offset(task, next), sizeof(T), value);
        record(task, next++, lane, old, fresh);
      }
      if (task.listing == Listing::kSteps) members.add<T>(olds, size, task.rule);
    }
    return next == last;
  }
};

/// For each change: finds its lane and its new bits.
struct Locate : Batch {
  static constexpr uint32_t kNowhere = UINT32_MAX;

  constexpr void operator()(uint32_t i) const {
    Task& task = task_of_change(i);
    kernels::with_lane_type(task.width, [&](auto zero) { run<decltype(zero)>(task, i); });
  }

  template <typename T>
  constexpr void run(Task& task, uint32_t i) const {
    const uint32_t lane = task.listing == Listing::kSteps ? lane_of<T>(task, keys[i]) : keys[i];
    if (lane >= task.held.size / sizeof(T)) {
      task.outcome = Outcome::kUnsound;
      return;
    }
    const auto old = static_cast<T>(get(task.held, lane * sizeof(T), sizeof(T)));
    auto fresh = static_cast<T>(get(values + value_offset(task, i), sizeof(T)));
    if (task.listing == Listing::kDifferences) fresh += old;
    if (task.listing == Listing::kSteps)
      fresh = kernels::take_step(old, static_cast<int32_t>(fresh));
    record(task, i, lane, old, fresh);
  }

  template <typename T>
  constexpr uint32_t lane_of(const Task& task, uint32_t key) const {
    const uint32_t c = key >> kClassShift;
    const uint32_t ordinal = key - (c << kClassShift);
    const auto members_before = [&](uint32_t word) { return total(kFirstClass + c, task, word); };
    const uint32_t word = last_up_to(ordinal, words_of(task), members_before);
    const uint32_t end = smaller((word + 1) * kWordBytes, task.held.size);
    uint32_t skipped = members_before(word);
    for (uint32_t at = word * kWordBytes; at < end; at += kChunkBytes) {
      const uint32_t size = smaller(kChunkBytes, end - at);
      const uint64_t olds = get(task.held, at, size);
      for (uint32_t i = 0; i < size; i += sizeof(T)) {
        if (kernels::class_of(static_cast<T>(olds >> (8 * i)), task.rule) != c) continue;
        if (skipped++ == ordinal) return (at + i) / sizeof(T);
      }
    }
    return kNowhere;
  }
};

/// For each change: what it adds to the remainder. That takes many steps, and within List the
/// threads that have no change just there would wait for them.
struct HashChange : Batch {
  constexpr void operator()(uint32_t i) const {
    const Task& task = task_of_change(i);
    if (task.outcome != Outcome::kDone) return;
    const uint32_t lane = terms[i] >> 32;
    terms[i] = crc->append_zeros(crc->extend(0, static_cast<uint32_t>(terms[i]), task.width),
                                 bytes_after(task.held, (lane + 1) * task.width - 1));
  }
};

/// For each task, once the changes' terms are running totals: derives the other remainder.
struct Conclude : Batch {
  constexpr void operator()(uint32_t t) const {
    Task& task = tasks[t];
    (task.fresh != nullptr ? task.before : task.after) ^= sum(task.first_change, task.count);
  }
};

/// For each kept change.
struct ScatterKept : Batch {
  bool swap;

  constexpr void operator()(uint32_t i) const {
    const Task& task = task_of_change(i);
    if (!task.is_written) return;
    uint8_t* lane = address(task.held, kept_positions[i] * task.width);
    uint8_t* value = kept_values + value_offset(task, i);
    const uint64_t fresh = get(value, task.width);
    if (swap) set(value, task.width, get(lane, task.width));
    set(lane, task.width, fresh);
  }
};

/// For each chunk of each word.
struct Fill : Batch {
  static constexpr uint32_t kChunksPerWord = kWordBytes / kChunkBytes;

  constexpr void operator()(uint32_t chunk) const {
    const Task& task = task_of_word(chunk / kChunksPerWord);
    const uint32_t at = (chunk - task.first_word * kChunksPerWord) * kChunkBytes;
    if (at >= task.held.size) return;
    const uint32_t size = smaller(kChunkBytes, task.held.size - at);
    set(task.held, at, size, get_fresh(task, at, size));
  }
};

/// For each chunk of two regions of one size.
struct Copy {
  Region from;
  Region to;

  constexpr void operator()(uint32_t chunk) const {
    const uint32_t at = chunk * kChunkBytes;
    const uint32_t size = smaller(kChunkBytes, to.size - at);
    set(to, at, size, get(from, at, size));
  }
};

/// For each value.
struct Put {
  uint8_t* data;
  uint32_t width;
  const int64_t* positions;
  const uint8_t* values;

  constexpr void operator()(uint32_t i) const {
    set(data + positions[i] * width, width, get(values + size_t{i} * width, width));
  }
};

}  // namespace weightpulse::gpu
