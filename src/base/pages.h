#pragma once

#include <weightpulse/bytes.h>

#include <memory>

#include "base/sink.h"

namespace weightpulse {

/// Zeroed memory from mmap, all of which returns to the system on destruction. Asks for huge pages,
/// since faulting in small pages costs more than all other work on the memory.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t size);

  uint8_t* data() const { return data_.get(); }

 private:
  struct Unmap {
    size_t size;
    void operator()(uint8_t* data) const;
  };
  std::unique_ptr<uint8_t, Unmap> data_;
};

/// Memory that grows in extents, so that a large rope is never moved or doubled.
class Rope final : public Blob {
 public:
  /// Appends to the rope, which must outlive the sink.
  Sink sink();
  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override;

 private:
  // The first bytes lie on the heap, so that a small rope stays small.
  static constexpr size_t kFirstBytes = 1 << 20;
  static constexpr size_t kExtentBytes = 16 << 20;

  Bytes first_;
  std::vector<Pages> extents_;
  uint64_t size_ = 0;
};

}  // namespace weightpulse
