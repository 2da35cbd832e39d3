#pragma once

#include <cstring>
#include <deque>

#include "gpu/queue.h"
#include "gpu/stand_in/controls.h"
#include "support/model.h"

namespace weightpulse::test {

inline std::shared_ptr<CudaDevice> stand_in(int gpu = 0, void* stream = nullptr) {
  // The tests link it, so its name is enough.
  static const int once = ::setenv("WEIGHTPULSE_CUDA", "libweightpulse_stand_in.so", 1);
  EXPECT_EQ(once, 0);
  return cuda_device(gpu, stream);
}

/// Gives a GPU the buffers that it would otherwise get as threads first need them, so that a test
/// which counts memory or allocations sees only those of its own work.
inline void warm_up(int gpu = 0) {
  GpuContext& context = Gpu::of(stand_in(gpu).get())->context();
  std::deque<GpuQueue> queues;
  for (int i = 0; i < 8; ++i) queues.emplace_back(context).begin(1);
}

/// Moves one in `period` of the 16-bit lanes to a neighbouring value, and returns how many.
inline int64_t nudge(Model& model, size_t period, Random& random) {
  int64_t count = 0;
  for (auto& [name, tensor] : model.tensors) {
    for (size_t i = 2 * (random() % period); i < tensor.bytes.size(); ++count) {
      ++tensor.bytes[i];
      i += 2 * (1 + random() % (2 * period - 1));
    }
  }
  return count;
}

/// Runs `work` as a GPU would, with its memory open. It leaves the library's streams alone.
inline void run_on(int gpu, std::function<void()> work) {
  stand_in_enqueue(
      gpu, &work, [](void* given) { (*static_cast<std::function<void()>*>(given))(); }, &work);
  stand_in_synchronize(gpu, &work);
}

/// The bytes that `work` moves between the host and the GPUs.
inline int64_t traffic_of(const std::function<void()>& work) {
  const StandInCounters before = *stand_in_counters();
  work();
  const StandInCounters& after = *stand_in_counters();
  return after.to_gpu - before.to_gpu + after.to_host - before.to_host;
}

/// A model's tensors, dealt out in turn to `gpus`. Each ends `shift` bytes before a page that
/// faults.
class GpuModel {
 public:
  explicit GpuModel(const Model& model, size_t shift = 0, const std::vector<int>& gpus = {0})
      : shapes_(model) {
    std::map<int, std::shared_ptr<Device>> devices;
    for (const int gpu : gpus) devices[gpu] = stand_in(gpu);
    for (const Tensor& tensor : model.view()) {
      const int gpu = gpus_.emplace_back(gpus[gpus_.size() % gpus.size()]);
      const size_t size = tensor.data.size();
      memory_.emplace_back(stand_in_allocate(gpu, shift + size), stand_in_free);
      weights_.push_back({tensor.info, {memory_.back().get(), size}, devices[gpu]});
    }
    load(model);
  }

  void load(const Model& model) const {
    const Weights given = model.view();
    for (size_t t = 0; t < given.size(); ++t)
      run_on(gpus_[t], [&] { std::ranges::copy(given[t].data, weights_[t].data.begin()); });
  }
  Model read() const {
    Model model = shapes_;
    const MutableWeights out = model.target();
    for (size_t t = 0; t < out.size(); ++t)
      run_on(gpus_[t], [&] { std::ranges::copy(weights_[t].data, out[t].data.begin()); });
    return model;
  }

  const MutableWeights& target() const { return weights_; }
  Weights view() const { return read_only(weights_); }

 private:
  Model shapes_;
  std::vector<int> gpus_;
  std::vector<std::shared_ptr<uint8_t>> memory_;
  MutableWeights weights_;
};

/// Views the first tensor of `block` as many tensors, each like one of `model`.
inline MutableWeights split_up(const GpuModel& block, const Model& model) {
  MutableWeights weights;
  MutableByteView rest = block.target().front().data;
  for (const Tensor& tensor : model.view()) {
    weights.push_back({tensor.info, rest.first(tensor.data.size()), block.target().front().device});
    rest = rest.subspan(tensor.data.size());
  }
  return weights;
}

/// All of a model's bytes in one tensor, since the stand-in is slow to open thousands of blocks.
inline Model as_one_block(const Model& model) {
  Bytes all;
  for (const Tensor& tensor : model.view())
    all.insert(all.end(), tensor.data.begin(), tensor.data.end());
  Model block;
  block.add("all", DType::kU8, {all.size()}) = all;
  return block;
}

/// Calls `attempt` with its first allocation failing, then its second, until it needs no more.
/// Returns how many failed.
inline int fail_each_allocation(const std::function<void()>& prepare,
                                const std::function<void()>& attempt,
                                const std::function<void(bool has_failed)>& check) {
  StandInCounters& counters = *stand_in_counters();
  for (int failed = 0;; ++failed) {
    SCOPED_TRACE(testing::Message() << "allocation " << failed + 1);
    prepare();
    counters.failing_allocation = counters.allocations + failed + 1;
    attempt();
    const bool has_failed = std::exchange(counters.failing_allocation, 0) <= counters.allocations;
    check(has_failed);
    if (!has_failed) return failed;
  }
}

}  // namespace weightpulse::test
