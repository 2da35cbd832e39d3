#pragma once

#include <memory>
#include <optional>

#include "base/file.h"

namespace weightpulse {

/// Throws InvalidArgument unless `count` bytes at `offset` lie within `size`.
void check_range(uint64_t offset, uint64_t count, uint64_t size);

/// Scratch bytes, held in memory while they are few and in a temporary file after that.
class Spool final : public Blob {
 public:
  static constexpr uint64_t kMemoryLimit = 16 << 20;

  Spool() = default;
  /// Moves to a file once the size passes `memory_limit`, in place of kMemoryLimit.
  explicit Spool(uint64_t memory_limit) : memory_limit_(memory_limit) {}
  /// Holds `bytes` in memory, however many they are.
  explicit Spool(Bytes bytes) : memory_(std::move(bytes)), size_(memory_.size()) {}
  /// Starts with the first `size` bytes of `file`, and appends after them.
  Spool(File file, uint64_t size) : file_(std::move(file)), size_(size) {}

  /// Grows by `count` unset bytes, which threads may then `write` concurrently.
  void grow(uint64_t count);
  void write(uint64_t offset, ByteView bytes);
  void append(ByteView bytes);

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override;

 private:
  uint64_t memory_limit_ = kMemoryLimit;
  Bytes memory_;
  std::optional<File> file_;
  uint64_t size_ = 0;
};

/// A range of another Blob.
class Slice final : public Blob {
 public:
  Slice(std::shared_ptr<const Blob> whole, uint64_t offset, uint64_t size)
      : whole_(std::move(whole)), offset_(offset), size_(size) {}

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override;

 private:
  std::shared_ptr<const Blob> whole_;
  uint64_t offset_;
  uint64_t size_;
};

/// Up to `length` bytes of `whole` from `offset`. Null if `whole` is null.
std::shared_ptr<const Blob> slice_of(std::shared_ptr<const Blob> whole, uint64_t offset,
                                     uint64_t length);

}  // namespace weightpulse
