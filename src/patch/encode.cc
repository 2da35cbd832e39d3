#include "patch/encode.h"

#include <atomic>

namespace weightpulse {

Index write_patch(const Source* before, const Source& after, Codec codec,
                  const Execution& execution, const Sink& sink, Edits* edits) {
  Index index;
  index.codec = codec;
  index.schema = after.schema();
  index.ties = after.ties();
  if (before != nullptr) {
    check_same_schema(before->schema(), "the old weights", after.schema(), "the new weights");
    index.ties = common_ties(before->ties(), after.ties());
  }
  const std::vector<Cell> cells = cells_of(index.schema, index.ties);
  if (edits != nullptr) *edits = {cells, std::vector<Edit>(cells.size())};
  std::vector<uint64_t> old_remainders(cells.size());
  std::vector<uint64_t> new_remainders(cells.size());
  std::atomic<uint64_t> changed = 0;

  ContainerWriter writer(sink);
  for_each_cell(cells, execution, before != nullptr ? "comparing" : "compressing", [&] {
    return [&, old_reader = before != nullptr ? before->reader() : nullptr,
            new_reader = after.reader(), coder = SegmentCoder()](size_t i) mutable {
      const Cell& cell = cells[i];
      const DType dtype = index.schema[cell.tensor].dtype;
      EncodedSegment segment;
      if (old_reader) {
        const ByteView old = old_reader->read(cell);
        segment = coder.encode(old, new_reader->peek(cell), dtype, codec);
        if (edits != nullptr) edits->edits[i] = Edit(old, coder.changes());
      } else {
        segment = coder.encode_dense(new_reader->read(cell), dtype);
        if (cell.offset == 0) segment.changed = index.schema[cell.tensor].elements();
      }
      old_remainders[i] = segment.remainders.before;
      new_remainders[i] = segment.remainders.after;
      changed += segment.changed;
      writer.add(i, cell, segment.coding, segment.bytes);
    };
  });

  index.changed = changed;
  index.crcs = tensor_crcs(index.schema, index.ties, new_remainders);
  index.target = digest_of(index.schema, index.crcs);
  if (before != nullptr) {
    index.base = digest_of(index.schema, tensor_crcs(index.schema, index.ties, old_remainders));
  }
  writer.finish(index);
  return index;
}

}  // namespace weightpulse
