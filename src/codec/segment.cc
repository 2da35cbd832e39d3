#include "codec/segment.h"

namespace weightpulse {
namespace {

SparseCoder::Values values_of(Coding coding) {
  return coding == Coding::kNewBits ? SparseCoder::Values::kNewBits
                                    : SparseCoder::Values::kDifferences;
}

}  // namespace

Coding sparse_coding(DType dtype, Codec codec) {
  if (codec == Codec::kAbsolute) return Coding::kNewBits;
  return traits(dtype).exponent_bits != 0 ? Coding::kSteps : Coding::kDifferences;
}

unsigned lane_width(DType dtype, Coding coding) {
  return coding == Coding::kDifferences ? 1 : traits(dtype).lane_bytes;
}

Remainders SegmentCoder::compare(ByteView before, CellView after, unsigned width) {
  return comparer_.run(before, after, width, changes_);
}

uint64_t SegmentCoder::count_changed_elements(ByteView before, DType dtype) {
  const unsigned bits = traits(dtype).bits;
  const unsigned lane_bits = 8 * changes_.width();
  // safetensors does not say how 6-bit elements are packed, so their bytes are counted.
  if (bits == lane_bits || bits == 6) return changes_.count();
  const std::span<uint32_t> at = positions_.reset(changes_.count());
  changes_.positions(at);
  uint64_t changed = 0;
  for (size_t i = 0; i < at.size(); ++i) {
    if (bits == 4) {
      const unsigned flips = before[at[i]] ^ changes_.values()[i];
      changed += ((flips & 0x0F) != 0 ? 1 : 0) + ((flips & 0xF0) != 0 ? 1 : 0);
    } else if (i == 0 || at[i] / (bits / lane_bits) != at[i - 1] / (bits / lane_bits)) {
      ++changed;
    }
  }
  return changed;
}

EncodedSegment SegmentCoder::encode(ByteView before, CellView after, DType dtype, Codec codec) {
  const Coding coding = sparse_coding(dtype, codec);
  // For a small tensor, a plain equality test costs less than setting up a comparison.
  constexpr size_t kSmall = 4096;
  if (before.size() <= kSmall && after.cast == nullptr &&
      std::ranges::equal(before, ByteView(after.data, after.size))) {
    const uint64_t remainder = kernels::active().remainder({after.data, after.size});
    changes_.reset(lane_width(dtype, coding));
    return {.coding = coding, .remainders = {remainder, remainder}};
  }
  const Remainders remainders = coding == Coding::kSteps
                                    ? steps_.compare(before, after, dtype, changes_)
                                    : compare(before, after, lane_width(dtype, coding));
  EncodedSegment segment = code(coding, before, dtype);
  segment.remainders = remainders;
  return segment;
}

EncodedSegment SegmentCoder::encode_again(ByteView before, CellView after, DType dtype) {
  if (changes_.width() != traits(dtype).lane_bytes)
    compare(before, after, traits(dtype).lane_bytes);
  return code(Coding::kNewBits, before, dtype);
}

EncodedSegment SegmentCoder::code(Coding coding, ByteView before, DType dtype) {
  EncodedSegment segment = {coding};
  if (changes_.count() == 0) return segment;
  segment.changed = count_changed_elements(before, dtype);

  sparse_bytes_.clear();
  WireWriter out(sparse_bytes_);
  if (segment.coding == Coding::kSteps) {
    steps_.encode(out);
  } else {
    sparse_.encode(before, changes_, dtype, values_of(segment.coding), out);
  }
  segment.bytes = sparse_bytes_;

  // Real weights never compress to half their size. Constant weights do, and show up as a change of
  // most lanes.
  const bool mostly_changed = changes_.count() * changes_.width() > before.size() / 2;
  if ((mostly_changed || might_be_denser(segment.bytes.size(), before.size())) &&
      PlaneCoder::noise_in(changes_.values(), changes_.width()) < segment.bytes.size()) {
    // The dense segment is built from the changes, so it holds the very bytes that were hashed.
    patched_.clear();
    patched_.append(before);
    changes_.write_to(patched_.data());
    const ByteView dense = encode_dense(patched_, dtype).bytes;
    if (dense.size() <= segment.bytes.size()) {
      segment.coding = Coding::kDense;
      segment.bytes = dense;
    }
  }
  return segment;
}

EncodedSegment SegmentCoder::encode_listed(const Listed& listed, Coding coding, DType dtype) {
  sparse_bytes_.clear();
  if (WireWriter out(sparse_bytes_); coding == Coding::kSteps) {
    steps_.take(listed, dtype);
    steps_.encode(out);
  } else {
    sparse_.write({listed.keys, listed.values}, coding == Coding::kNewBits ? dtype : DType::kU8,
                  out);
  }
  return {coding, sparse_bytes_};
}

Listed SegmentCoder::list(Coding coding, ByteView segment, size_t size, DType dtype) {
  WireReader in(segment);
  Listed listed = {};
  if (coding == Coding::kSteps) {
    listed = steps_.list(in, size, dtype);
  } else {
    const auto [positions, values] =
        sparse_.read(in, size, coding == Coding::kNewBits ? dtype : DType::kU8);
    listed = {{}, positions, values};
  }
  in.expect_end();
  return listed;
}

EncodedSegment SegmentCoder::encode_dense(ByteView bytes, DType dtype) {
  uint64_t remainder = 0;
  dense_bytes_.clear();
  WireWriter out(dense_bytes_);
  planes_.encode(bytes, dtype, out, &remainder);
  return {Coding::kDense, dense_bytes_, 0, {0, remainder}};
}

Remainders SegmentCoder::decode(Coding coding, ByteView segment, ByteView before, DType dtype) {
  WireReader in(segment);
  const Remainders remainders =
      coding == Coding::kSteps ? steps_.decode(in, before, dtype, changes_)
                               : sparse_.decode(in, before, dtype, values_of(coding), changes_);
  in.expect_end();
  return remainders;
}

void SegmentCoder::decode_dense(ByteView segment, DType dtype, MutableByteView out) {
  WireReader in(segment);
  planes_.decode(in, dtype, out);
  in.expect_end();
}

}  // namespace weightpulse
