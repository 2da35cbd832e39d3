#include "patch/encode.h"

#include <atomic>

#include "patch/gpu_encode.h"

namespace weightpulse {

Encoded write_segments(const Source* before, const Source& after, const Ties& ties, Codec codec,
                       const Execution& execution, const Sink& sink, Edits* edits) {
  const Schema& schema = after.schema();
  const std::vector<Cell> cells = cells_of(schema, ties);
  if (edits != nullptr) *edits = {cells, std::vector<Edit>(cells.size())};
  std::vector<uint64_t> old_remainders(cells.size());
  std::vector<uint64_t> new_remainders(cells.size());
  std::atomic<uint64_t> changed = 0;

  std::vector<std::optional<GpuSegment>> far;
  if (before != nullptr)
    far = encode_on_gpus(*before, after, cells, codec, execution,
                         edits != nullptr ? &edits->on_gpus : nullptr);

  SegmentWriter writer(sink);
  for_each_cell(cells, execution, before != nullptr ? "comparing" : "compressing", [&] {
    return [&, old_reader = before != nullptr ? before->reader() : nullptr,
            new_reader = after.reader(), coder = SegmentCoder()](size_t i) mutable {
      const Cell& cell = cells[i];
      const DType dtype = schema[cell.tensor].dtype;
      EncodedSegment segment;
      if (!far.empty() && far[i]) {
        segment = far[i]->segment;
      } else if (old_reader) {
        const ByteView old = old_reader->read(cell);
        segment = coder.encode(old, new_reader->peek(cell), dtype, codec);
        if (edits != nullptr) edits->edits[i] = Edit(old, coder.changes());
      } else {
        segment = coder.encode_dense(new_reader->read(cell), dtype);
      }
      old_remainders[i] = segment.remainders.before;
      new_remainders[i] = segment.remainders.after;
      changed += segment.changed;
      writer.add(i, cell, segment.coding, segment.bytes);
    };
  });
  return {changed, tensor_crcs(schema, ties, old_remainders),
          tensor_crcs(schema, ties, new_remainders), writer.finish()};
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
  Encoded encoded = write_segments(before, after, ties, codec, execution, sink, edits);
  Index index =
      index_of(after.schema(), std::move(ties), codec, std::move(encoded), before == nullptr);
  write_tail(index, sink);
  return index;
}

}  // namespace weightpulse
