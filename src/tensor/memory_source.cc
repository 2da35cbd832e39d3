#include "tensor/memory_source.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"

namespace weightpulse {
namespace {

void check_tensor(const Tensor& tensor) {
  const TensorInfo& info = tensor.info;
  check_name(info.name);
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
    views.push_back({tensor.info, tensor.data, tensor.device});
  return views;
}

Digest digest(const Weights& weights, const Execution& execution, const Cast& cast) {
  return scan(CastSource(MemorySource(weights), cast), execution);
}

class MemorySource::MemoryReader final : public Reader {
 public:
  explicit MemoryReader(const MemorySource& source) : source_(source) {}
  CellView peek(const Cell& cell) override {
    return {source_.panel(cell).read(scratch_).data(), cell.size};
  }

 private:
  const MemorySource& source_;
  Buffer<uint8_t> scratch_;
};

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
    const std::pair place(devices_[t].get(), data_[t]);
    const size_t first = tensor->data.empty() ? t : first_at.try_emplace(place, t).first->second;
    ties_.push_back(same_layout(schema_[first], schema_[t]) ? first : t);
  }
  check_limits(schema_);
}

std::unique_ptr<Source::Reader> MemorySource::reader() const {
  return std::make_unique<MemoryReader>(*this);
}

GpuCell MemorySource::on_gpu(const Cell& cell) const {
  return {Gpu::of(devices_[cell.tensor].get()), data_[cell.tensor] + cell.offset};
}

Panel MemorySource::panel(const Cell& cell) const {
  const GpuCell far = on_gpu(cell);
  const bool is_pinned = far.gpu != nullptr && far.gpu->is_pinned();
  return {cell.offset, cell.size, flat_rows(far.data, cell.size),
          is_pinned ? nullptr : devices_[cell.tensor].get()};
}

MemoryTarget::MemoryTarget(const MutableWeights& weights) : MemorySource(read_only(weights)) {
  // Each tensor's device, address and number.
  std::vector<std::tuple<const Device*, uintptr_t, size_t>> starts;
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (ties_[t] == t && schema_[t].bytes() != 0) {
      starts.emplace_back(devices_[t].get(), reinterpret_cast<uintptr_t>(data_[t]), t);
    }
  }
  std::ranges::sort(starts);
  for (size_t i = 1; i < starts.size(); ++i) {
    const auto [earlier_device, earlier_start, earlier] = starts[i - 1];
    const auto [device, start, t] = starts[i];
    if (device == earlier_device && start - earlier_start < schema_[earlier].bytes()) {
      throw InvalidArgument(
          concat("tensors ", quote(schema_[earlier].name), " and ", quote(schema_[t].name),
                 " overlap in memory, so they cannot be written; pass one of them"));
    }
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
      kept.push_back({schema_[t], {address({t, 0, 0}), schema_[t].bytes()}, devices_[t]});
    }
  }
  *this = MemoryTarget(kept);
}

uint8_t* MemoryTarget::address(const Cell& cell) const {
  // The constructor took these pointers as mutable.
  return const_cast<uint8_t*>(data_[cell.tensor]) + cell.offset;
}

}  // namespace weightpulse
