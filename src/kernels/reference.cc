#include "base/buffer.h"
#include "kernels/crc.h"
#include "kernels/kernels.h"

namespace weightpulse::kernels {
namespace {

uint64_t remainder(ByteView bytes) noexcept { return crc::extend(0, bytes); }

template <uint16_t (*Round)(uint32_t)>
void cast(const uint8_t* from, size_t count, uint8_t* to) noexcept {
  for (size_t i = 0; i < count; ++i) store(to + 2 * i, Round(load<uint32_t>(from + 4 * i)));
}

template <typename T>
struct Lanes {
  static T get(const uint8_t* data, size_t index) { return load<T>(data + index * sizeof(T)); }
  static void set(uint8_t* data, size_t index, T value) { store(data + index * sizeof(T), value); }

  static Scanned compare(Block before, const uint8_t* after, Found found) noexcept {
    size_t count = 0;
    for (size_t i = 0; i < before.lanes; ++i) {
      if (get(before.data, i) == get(after, i)) continue;
      found.at[count] = static_cast<uint16_t>(i);
      set(found.values, count++, get(after, i));
    }
    return {count, remainder({after, before.lanes * sizeof(T)})};
  }

  static Scanned compare_by_class(Block before, const uint8_t* after, Found found, ClassRule rule,
                                  ClassCursors& classes, ClassIndex& /*index*/) noexcept {
    const Scanned scanned = compare(before, after, found);
    for (size_t i = 0, next = 0; i < before.lanes; ++i) {
      const T old = get(before.data, i);
      ClassCursor& cursor = classes[class_of(old, rule)];
      if (next < scanned.count && found.at[next] == i) {
        *cursor.ordinal++ = cursor.members;
        *cursor.step++ = step_between(old, get(found.values, next++));
      }
      ++cursor.members;
    }
    return scanned;
  }

  static Scanned locate(Block before, Found found, ClassRule rule, ClassCursors& classes,
                        ClassIndex& /*index*/) noexcept {
    size_t count = 0;
    for (size_t i = 0; i < before.lanes; ++i) {
      const T old = get(before.data, i);
      ClassCursor& cursor = classes[class_of(old, rule)];
      if (*cursor.ordinal != cursor.members++) continue;
      ++cursor.ordinal;
      found.at[count] = static_cast<uint16_t>(i);
      set(found.values, count++, take_step(old, *cursor.step++));
    }
    return {count, remainder({before.data, before.lanes * sizeof(T)})};
  }

  static uint64_t remainder_change(Block before, Found found, size_t count) noexcept {
    std::array<uint8_t, kBlockLanes * sizeof(T)> flips;
    const size_t size = before.lanes * sizeof(T);
    std::fill_n(flips.begin(), size, 0);
    for (size_t i = 0; i < count; ++i) {
      set(flips.data(), found.at[i], get(before.data, found.at[i]) ^ get(found.values, i));
    }
    return remainder({flips.data(), size});
  }

  static void split(const uint8_t* lanes, size_t count, unsigned rotate, uint8_t* planes) noexcept {
    for (size_t i = 0; i < count; ++i) {
      const T bits = std::rotl(get(lanes, i), static_cast<int>(rotate));
      for (size_t k = 0; k < sizeof(T); ++k) planes[k * count + i] = bits >> (8 * k);
    }
  }

  static void join(const uint8_t* const* planes, size_t count, unsigned rotate,
                   uint8_t* lanes) noexcept {
    for (size_t i = 0; i < count; ++i) {
      T bits = 0;
      for (size_t k = 0; k < sizeof(T); ++k) bits |= T{planes[k][i]} << (8 * k);
      set(lanes, i, std::rotr(bits, static_cast<int>(rotate)));
    }
  }

  static constexpr LaneKernels kTable = {compare, compare_by_class, locate, compare_by_class,
                                         locate,  remainder_change, split,  join};
};

void count_bytes(ByteView bytes, ByteCounts& counts) noexcept {
  for (const uint8_t byte : bytes) ++counts[byte];
}

void find_values(ByteView bytes, ByteSet& set) noexcept {
  for (const uint8_t byte : bytes) set.add(byte);
}

Paired pair_exponents(ByteView plane, uint8_t* pairs, uint8_t* outliers) noexcept {
  Paired paired = {};
  for (const uint8_t exponent : plane) paired.top = std::max(paired.top, exponent);
  const auto depth = [&](size_t i) { return std::min<uint8_t>(paired.top - plane[i], kOutlier); };
  const size_t half = plane.size() / 2;
  for (size_t i = 0; i < half; ++i) pairs[i] = depth(i) | depth(half + i) << 4;
  for (size_t i = 0; i < plane.size(); ++i) {
    if (depth(i) == kOutlier) outliers[paired.outliers++] = plane[i];
  }
  return paired;
}

BitCursor pack_codes(ByteView symbols, const Codes& codes, BitCursor out) noexcept {
  for (size_t i = symbols.size(); i-- > 0;)
    out.put(codes[symbols[i]] & kCodeMask, codes[symbols[i]] >> kLengthShift);
  return out;
}

void bound(const Tile& tile, const Format& format, Bounds* bounds) noexcept {
  std::fill_n(bounds, divide_up(tile.columns, format.width), Bounds());
  for (size_t row = 0; row < tile.rows; ++row) {
    for (size_t i = 0; i < tile.columns; ++i) {
      const float weight = load_weight(tile.data + row * tile.stride, i, format.weights);
      bounds[i / format.width].add_weight(bits_of(weight));
    }
  }
}

bool scale(std::span<const Bounds> bounds, const Format& format, Scale* scales) noexcept {
  for (size_t i = 0; i < bounds.size(); ++i) scales[i] = scale_of(bounds[i], format);
  return std::all_of(scales, scales + bounds.size(),
                     [](const Scale& each) { return is_finite(each.divisor); });
}

void round(const Tile& tile, const Format& format, const Scale* scales, uint8_t* codes,
           size_t pitch) noexcept {
  for (size_t row = 0; row < tile.rows; ++row) {
    for (size_t i = 0; i < tile.columns; ++i) {
      const float weight = load_weight(tile.data + row * tile.stride, i, format.weights);
      codes[row * pitch + i] = code_of(weight, scales[i / format.width], format);
    }
  }
}

}  // namespace

const Kernels& reference() {
  static constexpr Kernels kTable = {
      "reference",    remainder,
      cast<bf16_of>,  cast<f16_of>,
      count_bytes,    find_values,
      pair_exponents, pack_codes,
      bound,          scale,
      round,          {Lanes<uint8_t>::kTable, Lanes<uint16_t>::kTable, Lanes<uint32_t>::kTable},
  };
  return kTable;
}

}  // namespace weightpulse::kernels
