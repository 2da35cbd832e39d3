#pragma once

#include <weightpulse/bytes.h>

#include "base/buffer.h"

namespace weightpulse {

/// Writes `bytes` as a zstd frame (RFC 8878) that holds only Huffman-coded literals. For the
/// exponents of an anchor this is several times as fast as zstd's own encoder, since the code comes
/// from a sample and is applied in vectors. Any zstd decoder reads the frame.
///
/// Returns false unless `bytes` are 16 to 64 KiB of varied values that the code makes shorter.
bool write_huffman_frame(ByteView bytes, Buffer<uint8_t>& frame);

}  // namespace weightpulse
