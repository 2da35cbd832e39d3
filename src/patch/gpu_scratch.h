#pragma once

#include "codec/segment.h"
#include "patch/container.h"
#include "patch/gpu_replay.h"

namespace weightpulse {

/// Scratch copies of a batch of cells on a GPU, to which a chain of patches is applied. The host
/// decodes one patch while the GPU applies the previous patch. One instance for each thread.
class GpuScratch {
 public:
  /// The cells of a batch may take this much `room`.
  GpuScratch(const Chain* chain, size_t room) : chain_(chain), room_(room) {}

  static size_t room_for(const Cell& cell) { return GpuQueue::room_for<uint8_t>(cell.size); }
  /// Starts a batch. The previous batch's work must have ended.
  void begin(GpuQueue& queue);
  /// Returns where the cell's copy will lie. Only the bytes that `slices` cover will be valid.
  /// `slices` must outlive the batch.
  uint8_t* add(const Cell& cell, const std::vector<HeldSlice>& slices);
  /// Returns once the copies hold the chain's result. Throws CorruptData.
  void replay();
  /// After `replay`: how many changes were listed for the copy at `bytes`, or 0 if several patches
  /// touched that cell.
  uint32_t changes_of_one_patch(const uint8_t* bytes) const;

 private:
  struct Copy {
    Cell cell;
    const std::vector<HeldSlice>* slices;
    uint8_t* bytes;
    uint32_t listed = 0;  ///< Changes, over all the patches.
    uint32_t patches = 0;
  };
  /// A segment whose keys and values, or dense bytes, lie in `keys_` and `values_`.
  struct Decoded {
    gpu::ApplyTask task;
    size_t tensor;
    bool is_dense;
    size_t first_key;
    size_t first_value;
  };

  void decode(const Container& patch, const Segment& segment, Copy& copy);
  void add_held_changes(const Listed& listed, const Segment& segment, const Copy& copy,
                        unsigned width);
  void send(const Container& patch);
  void check_sent();

  const Chain* chain_;
  size_t room_;
  GpuQueue* queue_ = nullptr;
  std::map<GpuContext*, gpu::Memory> memory_;
  size_t used_ = 0;
  std::vector<Copy> copies_;

  SegmentCoder coder_;
  Buffer<uint8_t> stored_;
  std::vector<Decoded> decoded_;
  Buffer<uint32_t> keys_;
  Buffer<uint8_t> values_;

  // The tasks that the GPU is working on, and where they come from.
  std::span<const gpu::ApplyTask> sent_;
  const Container* sent_patch_ = nullptr;
  std::vector<size_t> sent_tensors_;
};

}  // namespace weightpulse
