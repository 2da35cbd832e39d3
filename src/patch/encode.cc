#include "patch/encode.h"

#include "patch/diff.h"

namespace weightpulse {

Encoded write_anchor_segments(const Source& weights, const Execution& execution, const Sink& sink) {
  const Schema& schema = weights.schema();
  const std::vector<Cell> cells = cells_of(schema, weights.ties());
  std::vector<uint64_t> remainders(cells.size());
  SegmentWriter writer(sink);
  for_each_cell(cells, execution, "compressing", [&] {
    return [&, reader = weights.reader(), coder = SegmentCoder()](size_t i) mutable {
      const EncodedSegment segment =
          coder.encode_dense(reader->read(cells[i]), schema[cells[i].tensor].dtype);
      remainders[i] = segment.remainders.after;
      writer.add(i, cells[i], segment.coding, segment.bytes);
    };
  });
  const std::vector<uint64_t> crcs = tensor_crcs(schema, weights.ties(), remainders);
  return {0, crcs, crcs, writer.finish()};
}

Index index_of(Schema schema, Ties ties, Codec codec, Encoded encoded, bool is_anchor) {
  return {.codec = codec,
          .base = is_anchor ? std::nullopt : std::optional(digest_of(schema, encoded.old_crcs)),
          .target = digest_of(schema, encoded.new_crcs),
          .changed = is_anchor ? untied_elements(schema, ties) : encoded.changed,
          .schema = std::move(schema),
          .ties = std::move(ties),
          .crcs = std::move(encoded.new_crcs),
          .segments = std::move(encoded.segments)};
}

Index write_patch(const Source* before, const Source& after, Codec codec,
                  const Execution& execution, const Sink& sink, Edits* edits) {
  Ties ties = after.ties();
  if (before != nullptr) {
    check_same_schema(before->schema(), "the old weights", after.schema(), "the new weights");
    ties = common_ties(before->ties(), ties);
  }
  write_header(sink);
  Encoded encoded;
  if (before == nullptr) {
    encoded = write_anchor_segments(after, execution, sink);
  } else {
    Diff diff(*before, ties, {codec, execution, edits != nullptr});
    encoded = diff.compare_and_encode(after, sink);
    if (edits != nullptr) *edits = diff.take_edits();
  }
  Index index =
      index_of(after.schema(), std::move(ties), codec, std::move(encoded), before == nullptr);
  write_tail(index, sink);
  return index;
}

}  // namespace weightpulse
