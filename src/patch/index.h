#pragma once

#include <memory>
#include <optional>

#include "codec/segment.h"
#include "tensor/schema.h"

namespace weightpulse {

/// A range of one tensor, within one cell, that decodes on its own.
struct Segment {
  Cell range;
  Coding coding;
  uint64_t stored_at;  ///< Where the segment's bytes lie, in a patch that has been read.
  uint32_t stored_size;
  uint32_t check;  ///< The low half of the CRC of the stored bytes.
};

/// Everything in a patch but the segments' bytes.
struct Index {
  Codec codec = Codec::kRelative;
  std::optional<Digest> base;
  Digest target;
  uint64_t changed = 0;
  Schema schema;
  /// A tied tensor has no segments of its own, and uses those of the first tensor in its tie.
  Ties ties;
  std::vector<uint64_t> crcs;     ///< Of each tensor of the target.
  std::vector<Segment> segments;  ///< In order of tensor and offset.
  /// In the middle of a chain, another index whose `schema` and `ties` may serve for this index
  /// too. This index's `schema`, `ties` and `crcs` are then empty, so a long chain holds one list
  /// of tensors.
  std::shared_ptr<const Index> like;

  /// The index that holds the schema and the ties.
  const Index& with_schema() const { return like ? *like : *this; }
  /// The segments that apply to `tensor`, or to one cell of it.
  std::span<const Segment> segments_of(size_t tensor) const;
  std::span<const Segment> segments_in(const Cell& cell) const;
};

void write_index(const Index& index, Buffer<uint8_t>& out);

/// Parses and checks an index whose segments fill the bytes from `first_byte` to `end_byte`.
/// Throws CorruptData.
Index read_index(ByteView bytes, uint64_t first_byte, uint64_t end_byte);

}  // namespace weightpulse
