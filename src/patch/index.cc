#include "patch/index.h"

#include "base/compress.h"
#include "base/text.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxLayoutBytes = 256 << 20;
// No segment is twice the size of its cell, since dense coding takes over before that.
constexpr uint64_t kMaxStoredBytes = 2 * kCellBytes;

uint64_t end_of_cell(uint64_t offset, uint64_t tensor_bytes) {
  return std::min(tensor_bytes, offset - offset % kCellBytes + kCellBytes);
}

void write_digest(const Digest& digest, WireWriter& out) { out.fixed(digest.bytes); }
Digest read_digest(WireReader& in) { return {in.fixed<decltype(Digest::bytes)>()}; }

/// The part that compresses: names, shapes, ties and the ranges of segments.
Buffer<uint8_t> layout_of(const Index& index) {
  Buffer<uint8_t> layout;
  WireWriter out(layout);
  for (size_t t = 0; t < index.schema.size(); ++t) {
    const TensorInfo& tensor = index.schema[t];
    write_tensor_info(tensor, out);
    out.varint(t - index.ties[t]);
    if (index.ties[t] != t) continue;
    const auto segments = index.segments_of(t);
    out.varint(segments.size());
    uint64_t end = 0;
    for (const Segment& segment : segments) {
      const Cell& range = segment.range;
      out.varint(range.offset - std::exchange(end, range.offset + range.size));
      out.varint(end_of_cell(range.offset, tensor.bytes()) - end);
      out.fixed(segment.coding);
    }
  }
  return layout;
}

bool coding_allowed(Coding coding, const Index& index, DType dtype) {
  if (coding == Coding::kDense) return true;
  if (!index.base) return false;
  if (coding == Coding::kNewBits) return true;
  if (index.codec == Codec::kAbsolute) return false;
  return coding == Coding::kDifferences ||
         (coding == Coding::kSteps && traits(dtype).exponent_bits != 0);
}

/// Reads the segments of the last tensor: their ranges from `layout`, their sizes from `sizes`.
void read_segments(WireReader& layout, WireReader& sizes, uint64_t& next_byte, Index& index) {
  const TensorInfo& tensor = index.schema.back();
  const auto refuse = [&](std::string_view why) {
    throw CorruptData(concat("tensor ", quote(tensor.name), " ", why));
  };
  const uint64_t bytes = tensor.bytes();
  const unsigned width = element_bytes(tensor.dtype);
  uint64_t end = 0;
  uint64_t covered = 0;
  for (uint64_t count = layout.varint(); count != 0; --count) {
    const uint64_t skipped = layout.varint();
    if (skipped >= bytes - end) refuse("has a segment past its end");
    const uint64_t offset = end + skipped;
    const uint64_t room = end_of_cell(offset, bytes) - offset;
    const uint64_t unused = layout.varint();
    if (unused >= room) refuse("has an empty segment");
    const uint64_t size = room - unused;
    if (offset % width != 0 || size % width != 0) refuse("has a segment that splits an element");
    const auto coding = layout.fixed<Coding>();
    if (!coding_allowed(coding, index, tensor.dtype)) refuse("has a segment with a wrong coding");
    const uint64_t stored = sizes.varint();
    if (stored > kMaxStoredBytes) refuse("has an oversized segment");
    index.segments.push_back({{index.schema.size() - 1, offset, size},
                              coding,
                              next_byte,
                              static_cast<uint32_t>(stored),
                              sizes.fixed<uint32_t>()});
    next_byte += stored;
    end = offset + size;
    covered += size;
  }
  if (!index.base && covered != bytes) refuse("is incomplete in this anchor");
}

void read_tie(uint64_t distance, Index& index) {
  const size_t t = index.schema.size() - 1;
  const size_t first = t - distance;
  if (distance > t || index.ties[first] != first ||
      index.schema[first].dtype != index.schema[t].dtype ||
      index.schema[first].shape != index.schema[t].shape) {
    throw CorruptData(concat("tensor ", quote(index.schema[t].name), " has an impossible tie"));
  }
  index.ties.push_back(first);
  index.crcs.push_back(index.crcs[first]);
}

}  // namespace

std::span<const Segment> Index::segments_of(size_t tensor) const {
  const auto found = std::ranges::equal_range(segments, with_schema().ties[tensor], {},
                                              [](const Segment& s) { return s.range.tensor; });
  return {found.begin(), found.end()};
}

std::span<const Segment> Index::segments_in(const Cell& cell) const {
  const std::span<const Segment> all = segments_of(cell.tensor);
  const auto first = std::ranges::partition_point(
      all, [&](const Segment& s) { return s.range.offset + s.range.size <= cell.offset; });
  const auto last = std::ranges::partition_point(
      all, [&](const Segment& s) { return s.range.offset < cell.offset + cell.size; });
  return {first, last};
}

void write_index(const Index& index, Buffer<uint8_t>& out) {
  WireWriter writer(out);
  writer.fixed(index.codec);
  writer.fixed<uint8_t>(index.base ? 1 : 0);
  if (index.base) write_digest(*index.base, writer);
  write_digest(index.target, writer);
  writer.varint(index.changed);
  check_limits(index.schema);
  const Buffer<uint8_t> layout = layout_of(index);
  if (layout.size() > kMaxLayoutBytes)
    throw InvalidArgument(
        concat("the list of tensors passes the limit of ", kMaxLayoutBytes >> 20, " MiB"));
  write_packed(layout, out);
  for (size_t t = 0; t < index.schema.size(); ++t) {
    if (index.ties[t] != t) continue;
    writer.fixed(index.crcs[t]);
    for (const Segment& segment : index.segments_of(t)) {
      writer.varint(segment.stored_size);
      writer.fixed(segment.check);
    }
  }
}

Index read_index(ByteView bytes, uint64_t first_byte, uint64_t end_byte) {
  Index index;
  WireReader in(bytes);
  index.codec = in.fixed<Codec>();
  const auto has_base = in.fixed<uint8_t>();
  if (index.codec > Codec::kAbsolute || has_base > 1) throw CorruptData("its codec is unknown");
  if (has_base != 0) index.base = read_digest(in);
  index.target = read_digest(in);
  index.changed = in.varint();
  const Buffer<uint8_t> layout_bytes = read_packed(in, kMaxLayoutBytes);
  for (WireReader layout(layout_bytes); !layout.rest().empty();) {
    read_next_tensor(layout, index.schema);
    if (const uint64_t distance = layout.varint(); distance != 0) {
      read_tie(distance, index);
      continue;
    }
    index.ties.push_back(index.ties.size());
    index.crcs.push_back(in.fixed<uint64_t>());
    read_segments(layout, in, first_byte, index);
  }
  in.expect_end();
  try {
    check_limits(index.schema);
  } catch (const InvalidArgument& error) {
    throw CorruptData(error.what());
  }
  if (first_byte != end_byte) throw CorruptData("its segments do not add up to its size");
  if (digest_of(index.schema, index.crcs) != index.target) {
    throw CorruptData("its list of tensors does not match its target digest");
  }
  return index;
}

}  // namespace weightpulse
