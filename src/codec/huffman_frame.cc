#include "codec/huffman_frame.h"

#include <numeric>

#include "kernels/kernels.h"

namespace weightpulse {
namespace {

constexpr unsigned kLongestCode = 11;
/// A code's *share* is the part of all strings of kLongestCode bits that start with the code.
/// Its *rank* is the binary logarithm of that share.
constexpr int kAllShares = 1 << kLongestCode;
constexpr int kHighestRank = kLongestCode - kernels::kShortestCode;

/// For each byte value, zstd's *weight*: 0 if the value is absent, and 1 for the longest codes.
using CodeWeights = std::array<uint8_t, 256>;

/// The values that occur, each with the bits of its count as a float. Those bits are in the order
/// of the counts, and halving a count takes kHalving from them.
struct Census {
  static constexpr int32_t kHalving = 1 << 23;
  std::array<uint8_t, 256> values;
  std::array<int32_t, 256> keys;
  size_t size = 0;
  bool is_varied = true;  ///< False if one value is so common that zstd should look for runs.
};

/// Counts an eighth of the bytes. A value that occurs only in the rest counts as half of one.
Census take_census(ByteView bytes) {
  std::array<uint32_t, 256> counts = {};
  // An odd stride does not stay in the same columns of a matrix.
  constexpr size_t kStride = 63;
  for (size_t first = 0; first + 8 <= bytes.size(); first += kStride) {
    for (const uint8_t value : bytes.subspan(first).first<8>()) ++counts[value];
  }
  kernels::ByteSet present;
  for (unsigned value = 0; value < 256; ++value) {
    if (counts[value] != 0) present.add(value);
  }
  kernels::active().find_values(bytes, present);
  Census census;
  for (unsigned value = 0; value < 256; ++value) {
    census.values[census.size] = value;
    census.keys[census.size] =
        std::bit_cast<int32_t>(static_cast<float>(std::max(2 * counts[value], 1U)));
    census.size += present.has(value) ? 1 : 0;
    census.is_varied &= counts[value] < bytes.size() / 8 / 4;
  }
  return census;
}

/// Doubling a share costs that share and saves a bit for each use, so the best code doubles in the
/// order of count over share. A bisection finds most of those steps, and the rest fill what is
/// left.
CodeWeights choose_weights(const Census& census) {
  const std::span<const int32_t> keys(census.keys.data(), census.size);
  const auto rank_at = [](int32_t key, int32_t threshold) {
    return std::clamp((key - threshold) >> 23, 0, kHighestRank);
  };
  const auto shares_at = [&](int32_t threshold) {
    // Powers of two are made as floats, which vectorizes on every CPU.
    int32_t shares = 0;
    for (const int32_t key : keys)
      shares += static_cast<int32_t>(std::bit_cast<float>((127 + rank_at(key, threshold)) << 23));
    return shares;
  };
  auto threshold = std::bit_cast<int32_t>(16384.0F);
  for (int32_t step = 8 * Census::kHalving; step >= Census::kHalving / 64; step /= 2)
    threshold -= shares_at(threshold - step) <= kAllShares ? step : 0;

  std::array<int, 256> ranks;
  for (size_t i = 0; i < keys.size(); ++i) ranks[i] = rank_at(keys[i], threshold);
  // What is left is a multiple of the smallest share, so some step always fits.
  for (int left = kAllShares - shares_at(threshold); left != 0;) {
    const int limit = std::min<int>(std::bit_width(static_cast<unsigned>(left)), kHighestRank);
    int64_t best = 0;
    for (size_t i = 0; i < keys.size(); ++i) {
      const int64_t ratio = ranks[i] < limit ? keys[i] - ranks[i] * Census::kHalving : 0;
      best = std::max(best, ratio << 8 | static_cast<int64_t>(i));
    }
    left -= 1 << ranks[best % 256]++;
  }
  const int lowest = *std::min_element(ranks.begin(), ranks.begin() + keys.size());
  CodeWeights weights = {};
  for (size_t i = 0; i < keys.size(); ++i) weights[census.values[i]] = ranks[i] - lowest + 1;
  return weights;
}

/// zstd gives out codes in rising order of weight, and then of value.
kernels::Codes codes_of(const CodeWeights& weights) {
  std::array<unsigned, kLongestCode + 2> starts = {};
  for (const unsigned weight : weights) starts[weight + 1] += (1U << weight) / 2;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  const unsigned longest = std::countr_zero(starts.back());
  kernels::Codes codes = {};
  for (size_t value = 0; value < 256; ++value) {
    const unsigned weight = weights[value];
    if (weight == 0) continue;
    codes[value] = (longest + 1 - weight) << kernels::kLengthShift | starts[weight] >> (weight - 1);
    starts[weight] += 1U << (weight - 1);
  }
  return codes;
}

/// zstd stores the weights under an FSE code. This one is fixed, and suits pairs of exponents.
class WeightCoder {
 public:
  constexpr WeightCoder() {
    std::array<uint8_t, kStates> weight_of = {};
    size_t place = 0;
    for (size_t weight = 0; weight < kCounts.size(); ++weight) {
      for (unsigned i = 0; i < kCounts[weight]; ++i) {
        weight_of[place] = weight;
        place = (place + kStates / 2 + kStates / 8 + 3) % kStates;
      }
    }
    std::array next = kCounts;
    for (uint8_t state = 0; state < kStates; ++state) {
      const unsigned number = next[weight_of[state]]++;
      const auto bits = static_cast<uint8_t>(kStateBits + 1 - std::bit_width(number));
      std::fill_n(&steps_[weight_of[state]][(number << bits) - kStates], 1 << bits,
                  Step{state, bits});
    }
  }

  /// The decoder takes turns between two states and reads from the end, so the last weight is
  /// coded first.
  void write(ByteView weights, BitCursor& out) const {
    write_counts(out);
    std::array<unsigned, 2> states = {};
    for (size_t i = weights.size(); i-- > 0;) {
      const Step step = steps_[weights[i]][states[i % 2]];
      if (i + 2 < weights.size()) out.put(states[i % 2] % (1U << step.bits), step.bits);
      states[i % 2] = step.state;
    }
    out.put(states[1] | states[0] << kStateBits, 2 * kStateBits);
  }

 private:
  static constexpr unsigned kStateBits = 6;
  static constexpr unsigned kStates = 1 << kStateBits;
  /// How many states each weight has.
  static constexpr std::array<unsigned, kHighestRank + 2> kCounts = {18, 24, 4, 3, 3, 3,
                                                                     3,  3,  1, 1, 1};
  /// The state from which the decoder reads `bits` bits to reach a given state.
  struct Step {
    uint8_t state;
    uint8_t bits;
  };

  /// Each count takes only as many bits as the states that are left could need.
  static void write_counts(BitCursor& out) {
    out.put(kStateBits - 5, 4);
    unsigned most = kStates + 1;
    for (const unsigned count : kCounts) {
      const unsigned width = std::bit_width(most);
      const unsigned shorter = (1U << width) - 1 - most;
      const unsigned value = count + 1;
      out.put(value >> (width - 1) != 0 ? value + shorter : value,
              value < shorter ? width - 1 : width);
      most -= count;
    }
    out.put(0, -out.used % 8);
  }

  std::array<std::array<Step, kStates>, kCounts.size()> steps_ = {};
};

/// Ends a stream that is read backwards, and returns the byte after it.
uint8_t* end_stream(BitCursor out) {
  out.put(1, 8 - out.used);
  return out.next;
}

}  // namespace

bool write_huffman_frame(ByteView bytes, Buffer<uint8_t>& frame) {
  if (bytes.size() < 16 << 10 || bytes.size() > 64 << 10) return false;
  const Census census = take_census(bytes);
  if (!census.is_varied) return false;
  const CodeWeights weights = choose_weights(census);

  constexpr size_t kFrameHeader = 7;
  constexpr size_t kBlockHeader = 3;
  constexpr size_t kLiteralsHeader = 5;
  frame.clear();
  uint8_t* const start = frame.room(2 * bytes.size());
  uint8_t* const literals = start + kFrameHeader + kBlockHeader + kLiteralsHeader;
  // The weight of the last value that occurs follows from the others.
  static constexpr WeightCoder kWeightCoder;
  BitCursor out = {literals + 1};
  kWeightCoder.write(ByteView(weights).first(census.values[census.size - 1]), out);
  uint8_t* const stream_sizes = end_stream(out);
  const auto weights_size = stream_sizes - (literals + 1);
  if (weights_size > INT8_MAX) return false;

  const kernels::Codes codes = codes_of(weights);
  const size_t quarter = divide_up(bytes.size(), 4);
  uint8_t* end = stream_sizes + 3 * sizeof(uint16_t);
  for (size_t k = 0; k < 4; ++k) {
    const ByteView part = bytes.subspan(k * quarter, std::min(quarter, bytes.size() - k * quarter));
    const uint8_t* first =
        std::exchange(end, end_stream(kernels::active().pack_codes(part, codes, {end})));
    if (k < 3) store(stream_sizes + 2 * k, static_cast<uint16_t>(end - first));
  }
  const uint64_t literals_size = end - literals;
  *end++ = 0;  // The block has no matches.
  if (static_cast<size_t>(end - start) >= bytes.size()) return false;

  std::array<uint8_t, 24> header = {};
  out = {header.data()};
  out.put(0xFD2FB528, 32);
  out.put(0x60, 8);  // One segment, whose size less 256 follows in two bytes.
  out.put(bytes.size() - 256, 16);
  out.put(0b101, 3);  // The last block, and compressed.
  out.put(kLiteralsHeader + literals_size + 1, 21);
  out.put(0b1110, 4);  // Huffman-coded in four streams, with sizes of 18 bits.
  out.put(bytes.size() | literals_size << 18, 36);
  out.put(weights_size, 8);
  std::copy(header.data(), out.next, start);
  frame.extend(end - start);
  return true;
}

}  // namespace weightpulse
