#include "codec/sparse_coding.h"

#include "base/text.h"

namespace weightpulse {

SparseCoder::Lanes SparseCoder::complete_elements(Lanes lanes, ByteView before) {
  paired_.clear();
  values_.clear();
  for (size_t i = 0; i < lanes.positions.size(); ++i) {
    const uint32_t first = lanes.positions[i] & ~1U;
    if (paired_.empty() || paired_.end()[-2] != first) {
      paired_.append(std::array{first, first + 1});
      values_.append(before.subspan(size_t{4} * first, 8));
    }
    std::copy_n(&lanes.values[4 * i], 4, values_.end() - (lanes.positions[i] == first ? 8 : 4));
  }
  return {paired_, values_};
}

void SparseCoder::encode(ByteView before, const Changes& changes, DType dtype, Values values,
                         WireWriter& out) {
  changes.positions(positions_.reset(changes.count()));
  Lanes lanes = {positions_, changes.values()};
  if (values == Values::kDifferences) {
    const MutableByteView differences = values_.reset(changes.count());
    for (size_t i = 0; i < differences.size(); ++i)
      differences[i] = lanes.values[i] - before[lanes.positions[i]];
    lanes.values = differences;
    dtype = DType::kU8;
  } else if (traits(dtype).bits == 64) {
    lanes = complete_elements(lanes, before);
  }
  write(lanes, dtype, out);
}

void SparseCoder::write(Lanes lanes, DType dtype, WireWriter& out) {
  writer_.clear();
  writer_.put_positions(lanes.positions);
  out.varint(lanes.positions.size());
  writer_.finish(out);
  planes_.encode(lanes.values, dtype, out);
}

SparseCoder::Lanes SparseCoder::read(WireReader& in, size_t size, DType dtype) {
  const unsigned width = traits(dtype).lane_bytes;
  const size_t limit = size / width;
  const uint64_t count = in.varint();
  if (count > limit)
    throw CorruptData(concat(count, " changes do not fit in ", limit, " elements"));
  const std::span<uint32_t> positions = positions_.reset(count);
  reader_.start(in);
  reader_.get_positions(positions, limit);
  reader_.finish();
  for (size_t i = 0; traits(dtype).bits == 64 && i < count; i += 2) {
    if (i + 1 == count || positions[i] / 2 != positions[i + 1] / 2)
      throw CorruptData("a change covers half of an element");
  }
  planes_.decode(in, dtype, values_.reset(count * width));
  return {positions, values_};
}

Remainders SparseCoder::decode(WireReader& in, ByteView before, DType dtype, Values values,
                               Changes& changes) {
  if (values == Values::kDifferences) dtype = DType::kU8;
  const unsigned width = traits(dtype).lane_bytes;
  const std::span<const uint32_t> positions = read(in, before.size(), dtype).positions;

  const kernels::Kernels& target = kernels::active();
  const Blocks blocks(before, width);
  Remainders remainders;
  changes.reset(width);
  for (size_t b = 0, done = 0; b < blocks.count(); ++b) {
    const kernels::Block block = blocks[b];
    const uint64_t old = target.remainder({block.data, block.lanes * width});
    const auto rest = positions.subspan(done);
    const auto here = static_cast<size_t>(
        std::ranges::lower_bound(rest, (b + 1) * kernels::kBlockLanes) - rest.begin());
    const kernels::Found found = changes.open_block(here);
    for (size_t i = 0; i < here; ++i) found.at[i] = rest[i] % kernels::kBlockLanes;
    std::copy_n(values_.data() + done * width, here * width, found.values);
    if (values == Values::kDifferences) {
      for (size_t i = 0; i < here; ++i) found.values[i] += block.data[found.at[i]];
    }
    changes.close_block(here);
    done += here;
    remainders.append(old, old ^ target.lanes(width).remainder_change(block, found, here),
                      block.lanes * width);
  }
  return remainders;
}

}  // namespace weightpulse
