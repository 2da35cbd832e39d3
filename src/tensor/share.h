#pragma once

#include <weightpulse/sharded.h>

#include "tensor/memory_source.h"
#include "tensor/ranges.h"

namespace weightpulse {

/// What one rank holds of some tensors, in the published dtype. A lone trainer holds whole tensors.
class Share {
 public:
  /// A share of whole tensors. A `source` that is given by reference must outlive the share.
  explicit Share(const Source& source);
  /// Tensor `i` of `source` is the bytes from `offsets[i]` of `wholes[i]`. If `source` is a copy,
  /// `gpus` are the GPUs that its tensors were copied from.
  Share(const Source& source, Schema wholes, std::vector<uint64_t> offsets,
        std::vector<Gpu*> gpus = {});
  Share(std::unique_ptr<Source> source, Schema wholes, std::vector<uint64_t> offsets);
  /// Borrows the caller's memory. A tensor is whole, or else has at most one placement, which is
  /// contiguous both in the tensor and in memory. Throws InvalidArgument.
  Share(const Weights& weights, const Cast& cast);

  const Source& source() const { return *source_; }
  const Schema& wholes() const { return wholes_; }
  uint64_t offset(size_t i) const { return offsets_[i]; }
  uint64_t size(size_t i) const { return source_->schema()[i].bytes(); }
  /// The GPU of each tensor, or null, as `gpus_of` gives them.
  std::vector<Gpu*> gpus() const { return gpus_.empty() ? gpus_of(*source_) : gpus_; }

 private:
  void borrow(const Weights& views, const Cast& cast);

  std::unique_ptr<MemorySource> given_;
  std::unique_ptr<Source> owned_;
  const Source* source_ = nullptr;
  Schema wholes_;
  std::vector<uint64_t> offsets_;
  std::vector<Gpu*> gpus_;
};

/// The box, with no memory, that covers `bytes` bytes from `offset` in the flattened tensor.
Placement flat_box(const TensorInfo& tensor, uint64_t offset, uint64_t bytes);
/// Turns each shard into a tensor with a flat box. Throws InvalidArgument.
Weights as_tensors(const std::vector<Shard>& shards);

/// A cache key that is equal for weights that make the same Share. Empty if caching the Share could
/// keep memory alive, as a caller's own Device may.
Bytes identity_of(const Weights& weights);

/// Ranges of the tensors of `schema`, read from a share, as in RangeSource.
class ShareRanges final : public Source {
 public:
  /// Throws Conflict unless `share` holds all of `ranges`. `share` must outlive this object.
  ShareRanges(const Share& share, const Schema& schema, std::span<const Range> ranges);
  std::unique_ptr<Reader> reader() const override;
  GpuCell on_gpu(const Cell& cell) const override;
  /// The GPU of each range, as in Share::gpus.
  std::vector<Gpu*> gpus() const;

 private:
  class ShareReader;
  const Share& share_;
  std::vector<Range> places_;  ///< Where each range lies in the share.
};

}  // namespace weightpulse
