#include "base/compress.h"

#define ZSTD_STATIC_LINKING_ONLY  // For ZSTD_c_literalCompressionMode.
#include <weightpulse/error.h>
#include <zstd.h>

#include <new>

#include "base/text.h"
#include "base/wire.h"

namespace weightpulse {
namespace {

constexpr int kTextLevel = 3;
// A negative level is the stride of the match search. This stride still finds long runs.
constexpr int kNoiseLevel = -4096;

size_t checked(size_t result) {
  if (ZSTD_isError(result) != 0) throw IoError(concat("zstd failed: ", ZSTD_getErrorName(result)));
  return result;
}

}  // namespace

void Compressor::Free::operator()(ZSTD_CCtx* context) const { ZSTD_freeCCtx(context); }
void Compressor::Free::operator()(ZSTD_DCtx* context) const { ZSTD_freeDCtx(context); }

ByteView Compressor::compress(ByteView bytes, Mode mode) {
  if (!encoder_) encoder_.reset(ZSTD_createCCtx());
  if (!encoder_) throw std::bad_alloc();
  const auto set = [&](ZSTD_cParameter name, int value) {
    checked(ZSTD_CCtx_setParameter(encoder_.get(), name, value));
  };
  set(ZSTD_c_compressionLevel, mode == Mode::kText ? kTextLevel : kNoiseLevel);
  set(ZSTD_c_literalCompressionMode, ZSTD_ps_enable);
  const MutableByteView frame = frame_.reset(ZSTD_compressBound(bytes.size()));
  return frame.first(checked(
      ZSTD_compress2(encoder_.get(), frame.data(), frame.size(), bytes.data(), bytes.size())));
}

void Compressor::decompress(ByteView frame, MutableByteView out) {
  if (!decoder_) decoder_.reset(ZSTD_createDCtx());
  if (!decoder_) throw std::bad_alloc();
  const size_t size =
      ZSTD_decompressDCtx(decoder_.get(), out.data(), out.size(), frame.data(), frame.size());
  if (ZSTD_isError(size) != 0) {
    throw CorruptData(concat("compressed data is damaged: ", ZSTD_getErrorName(size)));
  }
  if (size != out.size()) {
    throw CorruptData(concat("compressed data holds ", size, " bytes, not ", out.size()));
  }
}

void write_packed(ByteView text, Buffer<uint8_t>& out) {
  WireWriter writer(out);
  writer.varint(text.size());
  writer.sized(Compressor().compress(text, Compressor::Mode::kText));
}

Buffer<uint8_t> read_packed(WireReader& in, uint64_t limit) {
  const uint64_t size = in.varint();
  if (size > limit) throw CorruptData(concat("it claims ", size, " bytes; the limit is ", limit));
  Buffer<uint8_t> text;
  Compressor().decompress(in.sized(), text.reset(size));
  return text;
}

}  // namespace weightpulse
