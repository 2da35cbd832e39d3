#include "base/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/spool.h"

namespace weightpulse {

Pages::Pages(size_t size) {
  if (size == 0) return;
  void* data = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  ::madvise(data, size, MADV_HUGEPAGE);
  data_ = {static_cast<uint8_t*>(data), Unmap{size}};
}

void Pages::Unmap::operator()(uint8_t* data) const { ::munmap(data, size); }

Sink Rope::sink() {
  return Sink([this](ByteView bytes) {
    std::vector<Sink::Copy> copies;
    if (extents_.empty() && size_ + bytes.size() <= kFirstBytes) {
      first_.insert(first_.end(), bytes.begin(), bytes.end());
      size_ += std::exchange(bytes, {}).size();
    }
    while (!bytes.empty()) {
      const size_t used = (size_ - first_.size()) % kExtentBytes;
      if (used == 0) extents_.emplace_back(kExtentBytes);
      const ByteView some = bytes.first(std::min(bytes.size(), kExtentBytes - used));
      copies.emplace_back(
          [some, to = extents_.back().data() + used] { std::ranges::copy(some, to); });
      bytes = bytes.subspan(some.size());
      size_ += some.size();
    }
    return Sink::all_of(std::move(copies));
  });
}

void Rope::read(uint64_t offset, MutableByteView out) const {
  check_range(offset, out.size(), size_);
  while (!out.empty()) {
    ByteView rest;
    if (offset < first_.size()) {
      rest = ByteView(first_).subspan(offset);
    } else {
      const uint64_t at = offset - first_.size();
      rest = ByteView(extents_[at / kExtentBytes].data(), kExtentBytes).subspan(at % kExtentBytes);
    }
    const size_t count = std::min(rest.size(), out.size());
    std::copy_n(rest.begin(), count, out.begin());
    out = out.subspan(count);
    offset += count;
  }
}

}  // namespace weightpulse
