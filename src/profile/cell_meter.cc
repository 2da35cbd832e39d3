#include "profile/cell_meter.h"

namespace weightpulse {
namespace {

using kernels::kBlockLanes;

template <typename T>
void count_moves(ByteView before, std::span<const uint32_t> positions, ByteView values,
                 unsigned exponent_bits, CellStep& step) {
  for (size_t i = 0; i < positions.size(); ++i) {
    const auto old = load<T>(&before[positions[i] * sizeof(T)]);
    const auto fresh = load<T>(&values[i * sizeof(T)]);
    ++step.left[kernels::exponent_of(old, exponent_bits)];
    ++step.entered[kernels::exponent_of(fresh, exponent_bits)];
    const auto ordinal = [](T bits) {
      return int64_t{static_cast<std::make_signed_t<T>>(kernels::ordered(bits))};
    };
    ++step.step_sizes[std::bit_width(
                          static_cast<uint64_t>(std::abs(ordinal(fresh) - ordinal(old)))) -
                      1];
  }
}

}  // namespace

bool has_float_lanes(DType dtype) {
  const DTypeTraits& row = traits(dtype);
  return row.exponent_bits != 0 && row.bits == 8 * row.lane_bytes;
}

kernels::ByteCounts CellMeter::count_exponents(ByteView bytes, DType dtype) {
  kernels::ByteCounts counts = {};
  if (!has_float_lanes(dtype)) return counts;
  const kernels::Kernels& target = kernels::active();
  const unsigned width = traits(dtype).lane_bytes;
  kernels::ByteCounts top_bytes = {};
  const Blocks blocks(bytes, width);
  for (size_t b = 0; b < blocks.count(); ++b) {
    const kernels::Block block = blocks[b];
    const MutableByteView planes = scratch_.reset(block.lanes * width);
    target.lanes(width).split(block.data, block.lanes, 1, planes.data());
    target.count_bytes(planes.last(block.lanes), top_bytes);
  }
  for (size_t byte = 0; byte < top_bytes.size(); ++byte)
    counts[byte >> (8 - traits(dtype).exponent_bits)] += top_bytes[byte];
  return counts;
}

/// Writes this step's flips. Each block of elements gets a u32 count, and then that many pairs of a
/// u16 position and the XOR of the old and new bits.
template <typename T>
void CellMeter::list_flips(ByteView before, Buffer<uint8_t>& flips) {
  using Lane = std::conditional_t<sizeof(T) == 8, uint32_t, T>;
  constexpr size_t kLanes = sizeof(T) == 8 ? 2 : 1;
  const ByteView values = coder_.changes().values();
  flips.clear();
  WireWriter out(flips);
  size_t i = 0;
  for (size_t end = kBlockLanes; end - kBlockLanes < before.size() / sizeof(T);
       end += kBlockLanes) {
    const size_t count_at = flips.size();
    uint32_t count = 0;
    out.fixed(count);
    for (; i < positions_.size() && positions_[i] / kLanes < end; ++count) {
      const size_t element = positions_[i] / kLanes;
      T flip = 0;
      for (; i < positions_.size() && positions_[i] / kLanes == element; ++i) {
        const T lane = load<Lane>(&before[positions_[i] * sizeof(Lane)]) ^
                       load<Lane>(&values[i * sizeof(Lane)]);
        flip |= lane << (positions_[i] % kLanes * 32);
      }
      out.fixed(static_cast<uint16_t>(element % kBlockLanes));
      out.fixed(flip);
    }
    store(&flips[count_at], count);
  }
}

template <typename T, typename Count>
void CellMeter::count_changed(size_t elements, std::vector<ByteView> flips, Count count,
                              CellStep& step) {
  constexpr size_t kPairBytes = sizeof(uint16_t) + sizeof(T);
  for (size_t first = 0; first < elements; first += kBlockLanes) {
    const MutableByteView block =
        scratch_.reset(std::min(kBlockLanes, elements - first) * sizeof(T));
    std::ranges::fill(block, 0);
    uint8_t* const sums = block.data();
    uint64_t changed = 0;
    for (size_t k = 0; k < flips.size(); ++k) {
      WireReader in(flips[k]);
      const ByteView pairs = in.take(in.fixed<uint32_t>() * kPairBytes);
      flips[k] = in.rest();
      for (const uint8_t* pair = pairs.data(); pair != pairs.data() + pairs.size();
           pair += kPairBytes) {
        uint8_t* const place = sums + load<uint16_t>(pair) * sizeof(T);
        const auto sum = load<T>(place);
        const T next = sum ^ load<T>(pair + sizeof(uint16_t));
        store(place, next);
        changed += count(next) - count(sum);
      }
      step.changed[k] += changed;
    }
  }
}

CellStep CellMeter::measure(ByteView before, CellView after, DType dtype,
                            std::span<const ByteView> earlier, Buffer<uint8_t>& flips) {
  CellStep step;
  const auto keep = [&](Codec codec, const EncodedSegment& segment) {
    step.stored[static_cast<size_t>(codec)] = {segment.coding,
                                               static_cast<uint32_t>(segment.bytes.size())};
  };
  const EncodedSegment relative = coder_.encode(before, after, dtype, Codec::kRelative);
  step.remainders = relative.remainders;
  keep(Codec::kRelative, relative);
  keep(Codec::kAbsolute, coder_.encode_again(before, after, dtype));

  const DTypeTraits& row = traits(dtype);
  coder_.changes().positions(positions_.reset(coder_.changes().count()));
  const auto tally = [&]<typename T>(T /*element*/, auto count) {
    list_flips<T>(before, flips);
    std::vector<ByteView> all = {flips};
    all.insert(all.end(), earlier.begin(), earlier.end());
    count_changed<T>(before.size() / sizeof(T), std::move(all), count, step);
  };
  const auto whole = [](auto flip) { return static_cast<uint64_t>(flip != 0); };
  if (row.bits == 64) {
    tally(uint64_t{}, whole);
  } else if (row.bits == 4) {
    tally(uint8_t{}, [&](uint8_t flip) { return whole(flip & 0x0F) + whole(flip & 0xF0); });
  } else {
    kernels::with_lane_type(row.lane_bytes, [&](auto lane) {
      tally(lane, whole);
      if (!has_float_lanes(dtype)) return;
      count_moves<decltype(lane)>(before, positions_, coder_.changes().values(), row.exponent_bits,
                                  step);
    });
  }
  return step;
}

}  // namespace weightpulse
