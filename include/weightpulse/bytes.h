#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace weightpulse {

/// Gives the Python bindings access to the classes that declare this struct a friend.
struct [[gnu::visibility("hidden")]] Internal;

#pragma GCC visibility push(default)

using Bytes = std::vector<uint8_t>;
using ByteView = std::span<const uint8_t>;
using MutableByteView = std::span<uint8_t>;

inline ByteView as_bytes(std::string_view text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

inline std::string_view as_text(ByteView bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

/// `text` made safe for a terminal: controls, bidirectional marks and invalid UTF-8 are escaped.
std::string printable(std::string_view text);

/// Bytes that may be larger than memory. Any number of threads may read at once.
class Blob {
 public:
  virtual ~Blob() = default;
  virtual uint64_t size() const = 0;
  /// Fills all of `out` from `offset`, or throws.
  virtual void read(uint64_t offset, MutableByteView out) const = 0;
  Bytes read_all() const;
};

/// A Blob over memory that the caller keeps alive.
class BlobView final : public Blob {
 public:
  explicit BlobView(ByteView bytes) : bytes_(bytes) {}
  uint64_t size() const override { return bytes_.size(); }
  void read(uint64_t offset, MutableByteView out) const override;

 private:
  ByteView bytes_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
