#include "patch/gpu_encode.h"

#include "base/text.h"

namespace weightpulse {

gpu::Task task_for(const gpu::Region& held, DType dtype, Coding coding, size_t number) {
  const DTypeTraits& type = traits(dtype);
  return {.held = held,
          .number = number,
          .listing = coding == Coding::kSteps         ? gpu::Listing::kSteps
                     : coding == Coding::kDifferences ? gpu::Listing::kDifferences
                                                      : gpu::Listing::kNewBits,
          .width = static_cast<uint8_t>(lane_width(dtype, coding)),
          .element_bits = static_cast<uint8_t>(std::bit_ceil(type.bits)),
          .rule = {static_cast<uint8_t>(type.exponent_bits)}};
}

std::vector<std::optional<GpuSegment>> encode_on_gpus(const Source& before, const Source& after,
                                                      const std::vector<Cell>& cells, Codec codec,
                                                      const Execution& execution, GpuEdits* edits) {
  if (!is_on_gpus(after, cells)) return {};
  std::vector<std::optional<GpuSegment>> found(cells.size());
  std::mutex mutex;
  for_each_batch(cells, execution, [&](size_t first, size_t end) {
    GpuWork work;
    for (size_t i = first; i < end; ++i) {
      const GpuCell old = before.on_gpu(cells[i]);
      const GpuCell fresh = after.on_gpu(cells[i]);
      if (old.gpu == nullptr || fresh.gpu == nullptr || !old.gpu->is_beside(*fresh.gpu) ||
          old.narrowing != gpu::Narrowing::kNone)
        continue;
      const DType dtype = after.schema()[cells[i].tensor].dtype;
      gpu::Task task = task_for(region_of(flat_rows(old.data, cells[i].size)), dtype,
                                sparse_coding(dtype, codec), i);
      task.fresh = fresh.data;
      task.narrowing = fresh.narrowing;
      work.add(*fresh.gpu, {task}, old.gpu);
    }
    GpuEdits own;
    SegmentCoder coder;
    for (const gpu::Item& item : work.compare(edits != nullptr ? &own : nullptr)) {
      const Cell& cell = cells[item.task.number];
      const TensorInfo& tensor = after.schema()[cell.tensor];
      if (item.task.outcome == gpu::Outcome::kTooDense) continue;
      if (item.task.outcome == gpu::Outcome::kUnsound)
        throw Conflict("the weights changed while they were being compared");
      GpuSegment& done = found[item.task.number].emplace();
      done.segment = coder.encode_listed(item, sparse_coding(tensor.dtype, codec), tensor.dtype);
      if (might_be_denser(done.segment.bytes.size(), cell.size)) {
        // The changes were kept, so all that is left to the host is to choose the coding.
        done.segment = coder.encode(before.reader()->read(cell), after.reader()->peek(cell),
                                    tensor.dtype, codec);
        if (done.segment.remainders.after != item.task.after)
          throw Conflict("the weights changed while they were being compared");
      }
      done.bytes.append(done.segment.bytes);
      done.segment.bytes = done.bytes;
    }
    const std::scoped_lock lock(mutex);
    if (edits != nullptr) edits->append(std::move(own));
  });
  return found;
}

}  // namespace weightpulse
