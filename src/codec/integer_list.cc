#include "codec/integer_list.h"

#include "base/text.h"

namespace weightpulse {
namespace {

// A list is cut into runs of whole chunks, and each run has a mode: 0 if it holds only zeros, and
// otherwise one more than the order of its Rice or gamma codes.
constexpr size_t kChunk = 64;
constexpr unsigned kMaxOrder = 31;
// A new run must save more than its header, or chance alone would start runs.
constexpr uint64_t kBitsToStartRun = 16;

/// The Rice order that suits `count` geometric values with this sum.
unsigned rice_order(uint64_t count, uint64_t sum) {
  const uint64_t total = sum + count / 2;
  const int guess =
      static_cast<int>(std::bit_width(total)) - static_cast<int>(std::bit_width(count));
  if (guess <= 0) return 0;
  return std::min<unsigned>(count << guess > total ? guess - 1 : guess, kMaxOrder);
}

/// The expected Rice-coded size, in bits, of `count` geometric values with this sum.
uint64_t estimate_bits(uint64_t count, uint64_t sum) {
  if (sum == 0) return 0;
  const unsigned order = rice_order(count, sum);
  return count * order + count / 2 + ((sum + count / 2) >> order);
}

// A gamma code gives the width of value >> order in unary, then every digit below the leading one.
constexpr unsigned gamma_width(uint32_t value, unsigned order) {
  return std::bit_width(value >> order);
}
constexpr unsigned gamma_digits(unsigned width, unsigned order) {
  return order + width - (width != 0 ? 1 : 0);
}

struct Code {
  unsigned order;
  bool gamma;
};

/// Rice codes, unless the values have so long a tail that gamma codes are shorter.
Code choose_code(std::span<const uint32_t> values, uint64_t sum, uint32_t all_bits) {
  Code best = {rice_order(values.size(), sum), false};
  const uint32_t suspicious = values.size() > 4 * kChunk ? 32 : 8;
  if (all_bits >> best.order < suspicious) return best;
  std::array<uint64_t, 33> with_width = {};
  uint64_t best_bits = values.size() * (best.order + 1);
  for (const uint32_t value : values) {
    ++with_width[std::bit_width(value)];
    best_bits += value >> best.order;
  }
  const unsigned rice = best.order;
  const unsigned widest = std::bit_width(all_bits);
  for (unsigned order = 0; order <= rice; ++order) {
    uint64_t bits = values.size() * (order + 1);
    for (unsigned width = order + 1; width <= widest; ++width) {
      bits += with_width[width] * (2 * (width - order) - 1);
    }
    if (bits < best_bits) {
      best = {order, true};
      best_bits = bits;
    }
  }
  return best;
}

/// `gaps` may not overlap `positions`.
void positions_to_gaps(std::span<const uint32_t> positions, std::span<uint32_t> gaps) {
  if (!gaps.empty()) gaps[0] = positions[0];
  for (size_t i = 1; i < gaps.size(); ++i) gaps[i] = positions[i] - positions[i - 1] - 1;
}

// Testing against a table, unlike shifting by the index, vectorizes on every CPU.
constexpr auto kSingleBits = [] {
  std::array<uint32_t, 32> bits = {};
  for (size_t i = 0; i < bits.size(); ++i) bits[i] = 1U << i;
  return bits;
}();

/// Writes the unary parts of Rice codes, eight at a time where they are short.
void put_quotients(std::span<const uint32_t> values, unsigned order, BitCursor& bits) {
  constexpr size_t kGroup = 8;
  for (; values.size() >= kGroup; values = values.subspan(kGroup)) {
    uint64_t ones = 0;
    uint64_t length = 0;
    for (size_t i = 0; i < kGroup; ++i) {
      length += values[i] >> order;
      ones |= uint64_t{1} << length++ % 64;
    }
    if (length <= kMaxBits) {
      bits.put(ones, length);
    } else {
      for (const uint32_t value : values.first(kGroup)) bits.put_unary(value >> order);
    }
  }
  for (const uint32_t value : values) bits.put_unary(value >> order);
}

/// Calls `body` with groups of `values` whose `order` low bits together fit one read or write. Each
/// group's length is a compile-time constant.
template <typename T, typename Body>
void in_groups(std::span<T> values, unsigned order, Body body) {
  const auto take = [&]<size_t Size> {
    for (; values.size() >= Size && Size * order <= kMaxBits; values = values.subspan(Size))
      body(values.template first<Size>());
  };
  take.template operator()<4>();
  take.template operator()<3>();
  take.template operator()<2>();
  take.template operator()<1>();
}

void put_low_bits(std::span<const uint32_t> values, unsigned order, BitCursor& bits) {
  const uint64_t unit = uint64_t{1} << order;
  in_groups(values, order, [&](auto group) {
    uint64_t digits = 0;
    for (size_t i = group.size(); i-- > 0;) digits = digits * unit + (group[i] & (unit - 1));
    bits.put(digits, group.size() * order);
  });
}

// Where nearly all lanes change, nearly all gaps are zero, and are skipped this many at a time.
constexpr size_t kZeroGroup = 32;

bool starts_with_zeros(std::span<const uint32_t> values) {
  if (values.size() < kZeroGroup) return false;
  uint32_t all_bits = 0;
  for (const uint32_t value : values.first<kZeroGroup>()) all_bits |= value;
  return all_bits == 0;
}

/// Writes the indices of the nonzero `values` to `places`, which must be just that long.
void find_nonzero(std::span<const uint32_t> values, std::span<uint32_t> places) {
  for (size_t first = 0, found = 0; found < places.size(); first += kZeroGroup) {
    if (starts_with_zeros(values.subspan(first))) continue;
    for (size_t i = first; i < first + kZeroGroup && found < places.size(); ++i) {
      places[found] = static_cast<uint32_t>(i);
      found += values[i] != 0 ? 1 : 0;
    }
  }
}

void gaps_to_positions(std::span<uint32_t> values, uint64_t limit) {
  uint64_t next = 0;
  for (size_t first = 0; first < values.size(); first += kZeroGroup) {
    if (starts_with_zeros(values.subspan(first))) {
      for (uint32_t i = 0; i < kZeroGroup; ++i) values[first + i] = static_cast<uint32_t>(next) + i;
      next += kZeroGroup;
      continue;
    }
    for (uint32_t& value : values.subspan(first, std::min(kZeroGroup, values.size() - first))) {
      next += uint64_t{value} + 1;
      value = static_cast<uint32_t>(next - 1);
    }
  }
  if (next > limit)
    throw CorruptData(concat("position ", next - 1, " is outside its ", limit, " elements"));
}

}  // namespace

void ListWriter::put_positions(std::span<const uint32_t> positions) {
  positions_to_gaps(positions, gaps_.reset(positions.size()));
  put_list(gaps_);
}

void ListReader::get_positions(std::span<uint32_t> positions, uint64_t limit) {
  get_list(positions);
  gaps_to_positions(positions, limit);
}

void ListWriter::clear() {
  unary_.clear();
  binary_.clear();
  previous_modes_ = {};
}

void ListWriter::put_number(uint32_t value, unsigned order) {
  const unsigned width = gamma_width(value, order);
  const unsigned digits = gamma_digits(width, order);
  unary_.write(width + 1, [&](auto& bits) { bits.put_unary(width); });
  binary_.write(digits, [&](auto& bits) { bits.put(low_bits(value, digits), digits); });
}

void ListWriter::put_signs(std::span<const int32_t> values) {
  binary_.write(values.size(), [&](auto& bits) {
    for (size_t first = 0; first < values.size(); first += 32) {
      const size_t count = std::min<size_t>(32, values.size() - first);
      uint32_t signs = 0;
      for (size_t i = 0; i < count; ++i)
        signs |= static_cast<uint32_t>(values[first + i] >> 31) & kSingleBits[i];
      bits.put(signs, count);
    }
  });
}

void ListWriter::put_list(std::span<const uint32_t> values, size_t depth) {
  if (values.empty()) return;
  if (depth < kListDepth) {
    uint32_t nonzero = 0;
    for (const uint32_t value : values) nonzero += value != 0 ? 1 : 0;
    // Below this share, even one bit for each zero is too much.
    const bool sparse = uint64_t{5} * nonzero < 2 * values.size();
    binary_.write(1, [&](auto& bits) { bits.put(sparse ? 1 : 0, 1); });
    if (sparse) {
      put_number(nonzero);
      if (nonzero == 0) return;
      const auto gaps = parts_[depth][0].reset(nonzero);
      const auto rest = parts_[depth][1].reset(nonzero);
      find_nonzero(values, rest);
      positions_to_gaps(rest, gaps);
      for (uint32_t& at : rest) at = values[at] - 1;
      put_list(gaps, depth + 1);
      put_list(rest, depth + 1);
      return;
    }
  }
  put_runs(values, previous_modes_[depth == 0 ? 0 : 1]);
}

void ListWriter::put_runs(std::span<const uint32_t> values, unsigned& previous_mode) {
  size_t count = 0;
  uint64_t sum = 0;
  uint64_t bits = 0;
  uint32_t all_bits = 0;
  while (count < values.size()) {
    const auto chunk = values.subspan(count, std::min(kChunk, values.size() - count));
    uint64_t chunk_sum = 0;
    uint32_t chunk_bits = 0;
    for (const uint32_t value : chunk) {
      chunk_sum += value;
      chunk_bits |= value;
    }
    const uint64_t alone = estimate_bits(chunk.size(), chunk_sum);
    const uint64_t joined = estimate_bits(count + chunk.size(), sum + chunk_sum);
    if (bits + alone + kBitsToStartRun < joined) {
      put_number(count / kChunk);
      put_run(values.first(count), sum, all_bits, previous_mode);
      values = values.subspan(count);
      count = sum = all_bits = 0;
    }
    bits = count == 0 ? alone : joined;
    count += chunk.size();
    sum += chunk_sum;
    all_bits |= chunk_bits;
  }
  if (values.size() > kChunk) put_number(0);
  put_run(values, sum, all_bits, previous_mode);
}

void ListWriter::put_run(std::span<const uint32_t> values, uint64_t sum, uint32_t all_bits,
                         unsigned& previous_mode) {
  const Code code = choose_code(values, sum, all_bits);
  const unsigned order = code.order;
  const unsigned mode = sum == 0 ? 0 : order + 1;
  const unsigned previous = std::exchange(previous_mode, mode);
  put_number(mode < previous ? 2 * (previous - mode) - 1 : 2 * (mode - previous));
  if (mode == 0) return;
  binary_.write(1, [&](auto& bits) { bits.put(code.gamma ? 1 : 0, 1); });
  if (code.gamma) {
    unary_.write(values.size() * 33, [=](auto& bits) {
      for (const uint32_t value : values) bits.put_unary(gamma_width(value, order));
    });
    binary_.write(values.size() * 32, [=](auto& bits) {
      for (const uint32_t value : values) {
        const unsigned digits = gamma_digits(gamma_width(value, order), order);
        bits.put(low_bits(value, digits), digits);
      }
    });
    return;
  }
  unary_.write(values.size() + (sum >> order),
               [=](auto& bits) { put_quotients(values, order, bits); });
  if (order != 0)
    binary_.write(values.size() * order, [=](auto& bits) { put_low_bits(values, order, bits); });
}

void ListWriter::finish(WireWriter& out) const {
  out.sized(unary_.bytes());
  out.sized(binary_.bytes());
}

void ListReader::start(WireReader& in) {
  unary_.reset(in.sized());
  binary_.reset(in.sized());
  previous_modes_ = {};
}

void ListReader::finish() {
  unary_.expect_end();
  binary_.expect_end();
}

void ListReader::add_gamma_digits(std::span<uint32_t> widths, unsigned order) {
  uint64_t total = 0;
  for (const uint32_t width : widths) {
    if (width > 32 - order) throw CorruptData("a number does not fit in 32 bits");
    total += gamma_digits(width, order);
  }
  BitReader::Burst bits = binary_.take(total);
  for (uint32_t& value : widths) {
    const unsigned digits = gamma_digits(value, order);
    value = static_cast<uint32_t>(uint64_t{value != 0 ? 1U : 0U} << digits | bits.get(digits));
  }
}

uint32_t ListReader::get_number(unsigned order) {
  uint32_t value = 0;
  unary_.get_unary({&value, 1});
  add_gamma_digits({&value, 1}, order);
  return value;
}

void ListReader::get_signs(std::span<int32_t> values) {
  BitReader::Burst bits = binary_.take(values.size());
  for (size_t first = 0; first < values.size(); first += 32) {
    const size_t count = std::min<size_t>(32, values.size() - first);
    const auto signs = static_cast<uint32_t>(bits.get(count));
    for (size_t i = 0; i < count; ++i) {
      const uint32_t flip = (signs & kSingleBits[i]) != 0 ? UINT32_MAX : 0;
      values[first + i] =
          static_cast<int32_t>((static_cast<uint32_t>(values[first + i]) ^ flip) - flip);
    }
  }
}

void ListReader::get_list(std::span<uint32_t> values, size_t depth) {
  if (values.empty()) return;
  if (depth < kListDepth && binary_.get(1) != 0) {
    const uint32_t nonzero = get_number();
    if (nonzero > values.size()) throw CorruptData("a list has more values than places");
    const auto at = parts_[depth][0].reset(nonzero);
    const auto rest = parts_[depth][1].reset(nonzero);
    get_list(at, depth + 1);
    get_list(rest, depth + 1);
    gaps_to_positions(at, values.size());
    std::ranges::fill(values, 0);
    for (size_t i = 0; i < nonzero; ++i) values[at[i]] = rest[i] + 1;
    return;
  }
  while (!values.empty()) {
    const size_t declared = values.size() > kChunk ? get_number() * kChunk : 0;
    if (declared >= values.size()) throw CorruptData("a run is longer than its list");
    const size_t count = declared != 0 ? declared : values.size();
    get_run(values.first(count), previous_modes_[depth == 0 ? 0 : 1]);
    values = values.subspan(count);
  }
}

void ListReader::get_run(std::span<uint32_t> values, unsigned& previous_mode) {
  const int64_t change = get_number();
  const int64_t mode = previous_mode + (change % 2 == 0 ? change / 2 : -(change + 1) / 2);
  if (mode < 0 || mode > kMaxOrder + 1) throw CorruptData("a run has an unknown mode");
  previous_mode = static_cast<unsigned>(mode);
  if (mode == 0) {
    std::ranges::fill(values, 0);
    return;
  }
  const unsigned order = previous_mode - 1;
  const bool gamma = binary_.get(1) != 0;
  unary_.get_unary(values);
  if (gamma) {
    add_gamma_digits(values, order);
  } else if (order != 0) {
    BitReader::Burst bits = binary_.take(values.size() * order);
    const auto mask = static_cast<uint32_t>(low_bits(UINT32_MAX, order));
    in_groups(values, order, [&](auto group) {
      uint64_t digits = bits.get(group.size() * order);
      for (uint32_t& value : group) {
        value = value << order | (digits & mask);
        digits >>= order;
      }
    });
  }
}

}  // namespace weightpulse
