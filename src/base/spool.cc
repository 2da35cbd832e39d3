#include "base/spool.h"

#include <weightpulse/error.h>

#include <algorithm>

#include "base/text.h"

namespace weightpulse {

void check_range(uint64_t offset, uint64_t count, uint64_t size) {
  if (offset > size || count > size - offset) {
    throw InvalidArgument(concat(count, " bytes at ", offset, " lie outside a blob of ", size));
  }
}

Bytes Blob::read_all() const {
  Bytes bytes(size());
  read(0, bytes);
  return bytes;
}

void BlobView::read(uint64_t offset, MutableByteView out) const {
  check_range(offset, out.size(), size());
  std::ranges::copy(bytes_.subspan(offset, out.size()), out.begin());
}

void Spool::grow(uint64_t count) {
  if (!file_ && size_ + count > memory_limit_) {
    file_ = File::temporary();
    file_->write(0, memory_);
    memory_ = Bytes();
  }
  size_ += count;
  if (file_) return;
  // Reserved pages cost nothing until written, whereas doubling would touch twice the size.
  if (size_ > memory_limit_ / 16) memory_.reserve(memory_limit_);
  memory_.resize(size_);
}

void Spool::write(uint64_t offset, ByteView bytes) {
  check_range(offset, bytes.size(), size_);
  if (file_) {
    file_->write(offset, bytes);
  } else {
    std::ranges::copy(bytes, memory_.data() + offset);
  }
}

void Spool::append(ByteView bytes) {
  grow(bytes.size());
  write(size_ - bytes.size(), bytes);
}

void Spool::read(uint64_t offset, MutableByteView out) const {
  if (file_) {
    file_->read(offset, out);
  } else {
    BlobView(memory_).read(offset, out);
  }
}

void Slice::read(uint64_t offset, MutableByteView out) const {
  check_range(offset, out.size(), size_);
  whole_->read(offset_ + offset, out);
}

std::shared_ptr<const Blob> slice_of(std::shared_ptr<const Blob> whole, uint64_t offset,
                                     uint64_t length) {
  if (!whole) return nullptr;
  offset = std::min(offset, whole->size());
  length = std::min(length, whole->size() - offset);
  return std::make_shared<Slice>(std::move(whole), offset, length);
}

}  // namespace weightpulse
