#include "tensor/memory_source.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "tensor/dtype.h"
#include "tensor/overlap.h"

namespace weightpulse {
namespace {

void check_tensor(const Tensor& tensor) {
  const TensorInfo& info = tensor.info;
  check_name(info.name);
  if (tensor.placements) {
    if (!tensor.data.empty() || info.bytes() == 0)
      throw InvalidArgument(
          concat("tensor ", quote(info.name), " has placements, so it needs elements and no data"));
    // With a gap or an overlap, a digest could cover bytes that are never written.
    for (const Placement& box : *tensor.placements) check_placement(box, info);
    check_cover(info, *tensor.placements, "placements");
    return;
  }
  if (tensor.data.size() != info.bytes()) {
    throw InvalidArgument(concat("tensor ", quote(info.name), " is ", describe(info), " and needs ",
                                 info.bytes(), " bytes, but has ", tensor.data.size()));
  }
  if (!tensor.data.empty() && tensor.data.data() == nullptr) {
    throw InvalidArgument(concat("tensor ", quote(info.name), " has no memory behind it"));
  }
}

bool same_layout(const TensorInfo& a, const TensorInfo& b) {
  return a.dtype == b.dtype && a.shape == b.shape;
}

}  // namespace

Weights read_only(const MutableWeights& weights) {
  Weights views;
  views.reserve(weights.size());
  for (const MutableTensor& tensor : weights)
    views.push_back({tensor.info, tensor.data, tensor.device, tensor.placements});
  return views;
}

Digest digest(const Weights& weights, const Execution& execution, const Cast& cast) {
  return scan(CastSource(MemorySource(weights), cast), execution);
}

class MemorySource::MemoryReader final : public Reader {
 public:
  explicit MemoryReader(const MemorySource& source) : source_(source) {}
  CellView peek(const Cell& cell) override {
    if (source_.is_flat(cell.tensor)) return {source_.slice(cell).read(scratch_).data(), cell.size};
    // A caller's range may start within a cell, and a cast reads two cells of F32 values.
    const Cell around = {cell.tensor, cell.offset - cell.offset % kCellBytes, 0};
    const MutableByteView bytes =
        gathered_.reset(divide_up(cell.offset % kCellBytes + cell.size, kCellBytes) * kCellBytes);
    for (uint64_t offset = 0; offset < bytes.size(); offset += kCellBytes) {
      for (const StridedSlice& slice : source_.slices({cell.tensor, around.offset + offset, 0}))
        slice.put_into(around, bytes, slice.read(scratch_));
    }
    return {&bytes[cell.offset - around.offset], cell.size};
  }

 private:
  const MemorySource& source_;
  Buffer<uint8_t> scratch_;
  Buffer<uint8_t> gathered_;
};

MemorySource::Boxed MemorySource::cut_boxes(const Tensor& tensor) {
  Boxed boxed = {tensor.placements, {}};
  boxed.by_cell.resize(divide_up(tensor.info.bytes(), kCellBytes));
  for (const Placement& box : *tensor.placements) {
    for (const StridedSlice& slice : slices_of(box, tensor.info, tensor.device.get())) {
      cut_into_cells(slice, [&](uint64_t cell, const StridedSlice& piece) {
        boxed.by_cell[cell].push_back(piece);
      });
    }
  }
  return boxed;
}

MemorySource::MemorySource(const Weights& weights) {
  std::vector<const Tensor*> sorted;
  for (const Tensor& tensor : weights) {
    check_tensor(tensor);
    sorted.push_back(&tensor);
  }
  std::ranges::sort(sorted, {}, [](const Tensor* tensor) -> auto& { return tensor->info.name; });
  std::map<std::pair<const Device*, const uint8_t*>, size_t> first_at;
  for (const Tensor* tensor : sorted) {
    const size_t t = schema_.size();
    if (t != 0 && schema_.back().name == tensor->info.name) {
      throw InvalidArgument(concat("the name ", quote(tensor->info.name), " appears twice"));
    }
    schema_.push_back(tensor->info);
    data_.push_back(tensor->data.data());
    devices_.push_back(tensor->device);
    if (tensor->placements) boxed_[t] = cut_boxes(*tensor);
    const std::pair place(devices_[t].get(),
                          is_flat(t) ? data_[t] : tensor->placements->front().data);
    const bool is_empty = tensor->data.empty() && is_flat(t);
    const size_t first = is_empty ? t : first_at.try_emplace(place, t).first->second;
    const bool is_tied = same_layout(schema_[first], schema_[t]) && is_flat(first) == is_flat(t) &&
                         (is_flat(t) || *sorted[first]->placements == *tensor->placements);
    ties_.push_back(is_tied ? first : t);
  }
  check_limits(schema_);
}

std::unique_ptr<Source::Reader> MemorySource::reader() const {
  return std::make_unique<MemoryReader>(*this);
}

GpuCell MemorySource::on_gpu(const Cell& cell) const {
  GpuCell found = {Gpu::of(devices_[cell.tensor].get())};
  if (is_flat(cell.tensor)) return {found.gpu, data_[cell.tensor] + cell.offset};
  // Pieces are cut where cells end, so a range with an end inside a cell is left to the host.
  const uint64_t end = cell.offset + cell.size;
  if (found.gpu == nullptr || cell.offset % kCellBytes != 0 ||
      (end % kCellBytes != 0 && end != schema_[cell.tensor].bytes()))
    return {};
  for (uint64_t offset = cell.offset; offset < end; offset += kCellBytes) {
    for (const StridedSlice& slice : slices({cell.tensor, offset, 0}))
      found.pieces.push_back({slice.region(), static_cast<uint32_t>(slice.offset_in(cell))});
  }
  return found;
}

std::vector<StridedSlice> MemorySource::slices(const Cell& cell) const {
  if (is_flat(cell.tensor)) return {slice(cell)};
  return boxed_.at(cell.tensor).by_cell[cell.offset / kCellBytes];
}

StridedSlice MemorySource::slice(const Cell& cell) const {
  const GpuCell place = on_gpu(cell);
  const bool is_pinned = place.gpu != nullptr && place.gpu->is_pinned();
  return {cell.offset, cell.size, flat_rows(place.data, cell.size),
          is_pinned ? nullptr : devices_[cell.tensor].get()};
}

MemoryTarget::MemoryTarget(const MutableWeights& weights) : MemorySource(read_only(weights)) {
  std::vector<Footprint> footprints;
  std::vector<size_t> owners;
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (ties_[t] != t || schema_[t].bytes() == 0) continue;
    const Device* device = devices_[t].get();
    if (is_flat(t)) {
      footprints.push_back({device, reinterpret_cast<uintptr_t>(data_[t]), schema_[t].bytes()});
    } else {
      for (const Placement& box : *boxed_[t].boxes) {
        if (product_of(box.shape) != 0)
          footprints.push_back(Footprint::of(device, box, element_bytes(schema_[t].dtype)));
      }
    }
    owners.resize(footprints.size(), t);
  }
  if (const auto found = find_overlap(footprints)) {
    throw InvalidArgument(
        concat("tensors ", quote(schema_[owners[found->first]].name), " and ",
               quote(schema_[owners[found->second]].name),
               " overlap in memory, so they cannot be written; pass one of them"));
  }
}

MemoryTarget::MemoryTarget(const MutableWeights& weights, const Schema& wanted)
    : MemoryTarget(weights) {
  if (schema_.size() <= wanted.size()) return;
  const auto is_wanted = [&](size_t t) {
    return std::ranges::binary_search(wanted, schema_[t].name, {}, &TensorInfo::name);
  };
  std::set<size_t> written;
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (is_wanted(t)) written.insert(ties_[t]);
  }
  MutableWeights kept;
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (is_wanted(t) || !written.contains(ties_[t])) {
      kept.push_back(
          is_flat(t)
              ? MutableTensor{schema_[t], {address({t, 0, 0}), schema_[t].bytes()}, devices_[t]}
              : MutableTensor{schema_[t], {}, devices_[t], boxed_[t].boxes});
    }
  }
  *this = MemoryTarget(kept);
}

uint8_t* MemoryTarget::address(const Cell& cell) const {
  // The constructor took these pointers as mutable.
  return const_cast<uint8_t*>(data_[cell.tensor]) + cell.offset;
}

}  // namespace weightpulse
