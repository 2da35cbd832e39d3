#pragma once

#include <weightpulse/bytes.h>

#include <memory>

#include "base/buffer.h"

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace weightpulse {

/// Makes and reads standard zstd frames. Keeps zstd contexts, so it belongs to one thread.
class Compressor {
 public:
  enum class Mode {
    kText,   ///< Looks for repeats.
    kNoise,  ///< Codes byte frequencies alone; in weights, short repeats are chance and cost more.
  };

  /// The result lasts until the next call.
  ByteView compress(ByteView bytes, Mode mode);
  /// Throws CorruptData unless `frame` decodes to exactly `out.size()` bytes.
  void decompress(ByteView frame, MutableByteView out);

 private:
  struct Free {
    void operator()(ZSTD_CCtx_s* context) const;
    void operator()(ZSTD_DCtx_s* context) const;
  };
  std::unique_ptr<ZSTD_CCtx_s, Free> encoder_;
  std::unique_ptr<ZSTD_DCtx_s, Free> decoder_;
  Buffer<uint8_t> frame_;
};

/// Appends the size of `text` and then its frame, both length-prefixed as WireWriter does.
void write_packed(ByteView text, Buffer<uint8_t>& out);
class WireReader;
/// Reads what `write_packed` wrote. Throws CorruptData if the text would be larger than `limit`.
Buffer<uint8_t> read_packed(WireReader& in, uint64_t limit);

}  // namespace weightpulse
