#include "patch/plane_coding.h"

#include "kernels/kernels.h"

namespace weightpulse {
namespace {

// Planes are cut into strips that stay in cache between being split and being compressed.
constexpr size_t kStripLanes = 128 << 10;

/// Moving the sign to the other end gives an 8-bit exponent a byte to itself.
unsigned rotation(DType dtype) { return traits(dtype).exponent_bits == 8 ? 1 : 0; }

}  // namespace

void PlaneCoder::encode(ByteView lanes, DType dtype, WireWriter& out) {
  const unsigned width = traits(dtype).lane_bytes;
  while (!lanes.empty()) {
    const size_t count = std::min(kStripLanes, lanes.size() / width);
    const MutableByteView planes = planes_.reset(count * width);
    kernels::active().lanes(width).split(lanes.data(), count, rotation(dtype), planes.data());
    for (size_t k = 0; k < width; ++k) {
      const ByteView plane = planes.subspan(k * count, count);
      const ByteView frame = compressor_.compress(plane, Compressor::Mode::kNoise);
      out.sized(frame.size() < count ? frame : plane);
    }
    lanes = lanes.subspan(count * width);
  }
}

void PlaneCoder::decode(WireReader& in, DType dtype, MutableByteView lanes) {
  const unsigned width = traits(dtype).lane_bytes;
  while (!lanes.empty()) {
    const size_t count = std::min(kStripLanes, lanes.size() / width);
    const MutableByteView scratch = planes_.reset(count * width);
    std::array<const uint8_t*, 4> planes = {};
    for (size_t k = 0; k < width; ++k) {
      const ByteView stored = in.sized();
      planes[k] = stored.data();
      if (stored.size() == count) continue;
      compressor_.decompress(stored, scratch.subspan(k * count, count));
      planes[k] = scratch.data() + k * count;
    }
    kernels::active().lanes(width).join(planes.data(), count, rotation(dtype), lanes.data());
    lanes = lanes.subspan(count * width);
  }
}

}  // namespace weightpulse
