#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

namespace weightpulse {

static_assert(std::endian::native == std::endian::little, "Weights are little-endian in memory");

template <typename T>
T load(const uint8_t* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <typename T>
void store(uint8_t* to, T value) noexcept {
  std::memcpy(to, &value, sizeof(T));
}

constexpr uint64_t divide_up(uint64_t value, uint64_t unit) {
  return value / unit + (value % unit != 0 ? 1 : 0);
}

/// A vector of plain values that never initialises them, so that kernels can write past its size.
template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(std::span<const T> values) { append(values); }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    data_ = std::move(other.data_);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
    return *this;
  }

  T* data() const { return data_.get(); }
  T* begin() const { return data(); }
  T* end() const { return data() + size_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  T& operator[](size_t index) const { return data_[index]; }

  /// Makes room for `count` more values and returns where they go; `extend` then claims them.
  T* room(size_t count) {
    if (capacity_ - size_ < count) {
      const size_t capacity = std::max(size_ + count, 2 * capacity_);
      auto larger = std::make_unique_for_overwrite<T[]>(capacity);
      std::copy_n(data(), size_, larger.get());
      data_ = std::move(larger);
      capacity_ = capacity;
    }
    return end();
  }
  void extend(size_t count) { size_ += count; }
  void clear() { size_ = 0; }

  /// Drops the contents and returns `count` unset values.
  std::span<T> reset(size_t count) {
    clear();
    room(count);
    extend(count);
    return {data(), count};
  }

  void append(std::span<const T> values) {
    std::copy(values.begin(), values.end(), room(values.size()));
    extend(values.size());
  }

 private:
  std::unique_ptr<T[]> data_;
  size_t size_ = 0;
  size_t capacity_ = 0;
};

/// A few buffers to use again, since a new one costs a fault for each of its pages.
class SpareBuffers {
 public:
  Buffer<uint8_t> take() { return count_ == 0 ? Buffer<uint8_t>() : std::move(buffers_[--count_]); }
  void give_back(Buffer<uint8_t> buffer) {
    if (count_ < buffers_.size()) buffers_[count_++] = std::move(buffer);
  }

 private:
  std::array<Buffer<uint8_t>, 16> buffers_;
  size_t count_ = 0;
};

}  // namespace weightpulse
