#pragma once

#include <weightpulse/bytes.h>
#include <weightpulse/error.h>

#include "kernels/bit_cursor.h"

namespace weightpulse {

constexpr uint64_t low_bits(uint64_t value, unsigned count) {
  return value & ((uint64_t{1} << count) - 1);
}

/// Packs bits into bytes, lowest bit first.
class BitWriter {
 public:
  /// Lets `body` write up to `most_bits` to a cursor, which stays in registers meanwhile.
  template <typename Body>
  void write(uint64_t most_bits, Body body) {
    BitCursor cursor = state_;
    cursor.next = bytes_.room(most_bits / 8 + 16);
    body(cursor);
    bytes_.extend(cursor.next - bytes_.end());
    state_ = cursor;
  }

  void clear() {
    bytes_.clear();
    state_ = {};
  }
  /// Everything written, with zeros up to the next byte.
  ByteView bytes() const { return {bytes_.data(), bytes_.size() + (state_.used != 0 ? 1 : 0)}; }

 private:
  Buffer<uint8_t> bytes_;
  BitCursor state_;
};

/// Reads what BitWriter wrote. Throws CorruptData rather than pass the end.
class BitReader {
 public:
  /// Reads without checks, from registers.
  struct Burst {
    const uint8_t* bytes;
    uint64_t position;

    uint64_t get(unsigned count) {
      const uint64_t value = low_bits(load<uint64_t>(bytes + position / 8) >> position % 8, count);
      position += count;
      return value;
    }
  };

  void reset(ByteView bytes) {
    // The padding lets every read load eight bytes.
    const MutableByteView copy = bytes_.reset(bytes.size() + 8);
    std::fill_n(std::copy(bytes.begin(), bytes.end(), copy.begin()), 8, 0);
    position_ = 0;
    end_ = 8 * bytes.size();
  }

  /// Claims the next `count` bits.
  Burst take(uint64_t count) {
    if (count > end_ - position_) overrun();
    return {bytes_.data(), std::exchange(position_, position_ + count)};
  }
  uint64_t get(unsigned count) { return take(count).get(count); }

  /// Fills `out` with the lengths of runs of zeros that each end in a one.
  void get_unary(std::span<uint32_t> out) {
    Burst burst = {bytes_.data(), position_};
    uint64_t run_start = position_;
    for (auto next = out.begin(); next != out.end();) {
      const uint64_t base = burst.position;
      if (base >= end_) overrun();
      for (uint64_t ones = burst.get(kMaxBits); ones != 0 && next != out.end(); ones &= ones - 1) {
        const uint64_t one = base + std::countr_zero(ones);
        *next++ = static_cast<uint32_t>(one - run_start);
        run_start = one + 1;
      }
    }
    position_ = run_start;
  }

  void expect_end() {
    if (end_ - position_ >= 8 || get(end_ - position_) != 0) {
      throw CorruptData("unexpected bits follow a bit stream");
    }
  }

 private:
  [[noreturn]] static void overrun() { throw CorruptData("a bit stream ends too soon"); }

  Buffer<uint8_t> bytes_;
  uint64_t position_ = 0;
  uint64_t end_ = 0;
};

}  // namespace weightpulse
