#include "patch/sparse_coding.h"

#include "base/text.h"

namespace weightpulse {

void SparseCoder::encode(ByteView before, const Changes& changes, DType dtype, Values values,
                         WireWriter& out) {
  const std::span<uint32_t> positions = positions_.reset(changes.count());
  changes.positions(positions);
  ByteView lanes = changes.values();
  if (values == Values::kDifferences) {
    const MutableByteView differences = values_.reset(lanes.size());
    for (size_t i = 0; i < lanes.size(); ++i) differences[i] = lanes[i] - before[positions[i]];
    lanes = differences;
    dtype = DType::kU8;
  }
  writer_.clear();
  writer_.put_positions(positions);
  out.varint(positions.size());
  writer_.finish(out);
  planes_.encode(lanes, dtype, out);
}

Remainders SparseCoder::decode(WireReader& in, ByteView before, DType dtype, Values values,
                               Changes& changes) {
  if (values == Values::kDifferences) dtype = DType::kU8;
  const unsigned width = traits(dtype).lane_bytes;
  const size_t limit = before.size() / width;
  const uint64_t count = in.varint();
  if (count > limit)
    throw CorruptData(concat(count, " changes do not fit in ", limit, " elements"));
  const std::span<uint32_t> positions = positions_.reset(count);
  reader_.start(in);
  reader_.get_positions(positions, limit);
  reader_.finish();
  planes_.decode(in, dtype, values_.reset(count * width));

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
