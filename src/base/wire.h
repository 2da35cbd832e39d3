#pragma once

#include <weightpulse/bytes.h>
#include <weightpulse/error.h>

#include "base/buffer.h"

namespace weightpulse {

/// Appends little-endian integers, LEB128 varints and length-prefixed strings.
class WireWriter {
 public:
  explicit WireWriter(Buffer<uint8_t>& out) : out_(out) {}

  template <typename T>
  void fixed(T value) {
    store(out_.room(sizeof(T)), value);
    out_.extend(sizeof(T));
  }
  void varint(uint64_t value) {
    for (; value > 0x7F; value >>= 7) fixed(static_cast<uint8_t>(value | 0x80));
    fixed(static_cast<uint8_t>(value));
  }
  void sized(ByteView bytes) {
    varint(bytes.size());
    out_.append(bytes);
  }

 private:
  Buffer<uint8_t>& out_;
};

/// Reads what WireWriter wrote. Throws CorruptData rather than pass the end.
class WireReader {
 public:
  explicit WireReader(ByteView bytes) : rest_(bytes) {}

  ByteView take(uint64_t size) {
    if (size > rest_.size()) throw CorruptData("a field runs past the end of its data");
    const ByteView taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }
  template <typename T>
  T fixed() {
    return load<T>(take(sizeof(T)).data());
  }
  uint64_t varint() {
    uint64_t value = 0;
    for (unsigned shift = 0;; shift += 7) {
      const auto byte = fixed<uint8_t>();
      if (shift == 63 && byte > 1) throw CorruptData("a number does not fit in 64 bits");
      value |= uint64_t{byte & 0x7FU} << shift;
      if (byte < 0x80) return value;
    }
  }
  ByteView sized() { return take(varint()); }
  ByteView rest() const { return rest_; }
  void expect_end() const {
    if (!rest_.empty()) throw CorruptData("unexpected bytes follow the data");
  }

 private:
  ByteView rest_;
};

}  // namespace weightpulse
