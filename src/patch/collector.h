#pragma once

#include "patch/replay.h"

namespace weightpulse {

/// Lists the changes to one tensor in order, a cell at a time. Later changes replace earlier ones.
class Collector {
 public:
  explicit Collector(const TensorInfo& tensor)
      : found_{tensor}, unit_(element_bytes(tensor.dtype)) {}

  /// `old` may be empty if every change covers whole elements.
  void open(const Cell& cell, ByteView old);
  /// Takes lanes of `width` bytes, counted from `offset` in the cell.
  void add(size_t offset, SparseCoder::Lanes lanes, unsigned width);
  /// Returns where to write a range of the cell that changes everywhere.
  MutableByteView cover(size_t offset, size_t size);
  void close();
  TensorChanges finish() { return std::move(found_); }

 private:
  TensorChanges found_;
  unsigned unit_;
  Cell cell_ = {};
  ByteView old_;
  Buffer<uint8_t> bytes_;
  std::vector<uint64_t> marks_;  ///< A bit for each element.
};

/// Whether `chain` gives all of a tensor without its old bytes.
bool gives_whole(const Chain& chain, size_t tensor);

/// A source of the tensors for which `gives_whole` holds. The chain must outlive the source.
class DenseTensors final : public Source {
 public:
  explicit DenseTensors(const Chain& chain);
  std::unique_ptr<Reader> reader() const override;

 private:
  const Chain& chain_;
};

/// The changes that absolute patches make to a tensor. Throws CorruptData.
TensorChanges collect(const Chain& chain, size_t tensor);

}  // namespace weightpulse
