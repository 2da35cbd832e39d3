#include "codec/plane_coding.h"

#include "codec/huffman_frame.h"
#include "kernels/crc.h"
#include "kernels/kernels.h"

namespace weightpulse {
namespace {

// Planes are cut into strips that stay in cache between being split and being compressed.
constexpr size_t kStripLanes = 128 << 10;

/// Rotating the sign to the lowest bit gives an 8-bit exponent a byte to itself.
unsigned rotation(DType dtype) { return traits(dtype).exponent_bits == 8 ? 1 : 0; }

/// Whether a sample of a long plane has equal pairs of bytes about as seldom as random bytes do.
/// Planes of float fractions do, and not passing them to zstd saves two copies of half the model.
/// The plane is every `pitch`-th byte.
bool looks_like_noise(ByteView plane, size_t pitch = 1) {
  constexpr uint64_t kSamples = 1024;
  if (plane.size() / pitch < 8 * kSamples) return false;
  std::array<uint32_t, 256> seen = {};
  uint64_t equal_pairs = 0;
  const size_t stride = pitch * ((plane.size() / pitch / kSamples - 1) | 1);
  for (size_t i = 0; i < kSamples; ++i) equal_pairs += seen[plane[i * stride]]++;
  return equal_pairs < kSamples * kSamples / 2 / 220;
}

bool holds_exponents(DType dtype, size_t plane) {
  return rotation(dtype) != 0 && plane + 1 == traits(dtype).lane_bytes;
}

}  // namespace

size_t PlaneCoder::noise_in(ByteView lanes, unsigned width) {
  size_t bytes = 0;
  for (size_t k = 0; k < width; ++k)
    bytes += looks_like_noise(lanes.subspan(k), width) ? lanes.size() / width : 0;
  return bytes;
}

void PlaneCoder::write_plane(ByteView plane, WireWriter& out) {
  if (looks_like_noise(plane)) {
    out.sized(plane);
    return;
  }
  const ByteView frame = compressor_.compress(plane, Compressor::Mode::kNoise);
  out.sized(frame.size() < plane.size() ? frame : plane);
}

ByteView PlaneCoder::read_plane(WireReader& in, MutableByteView scratch) {
  const ByteView stored = in.sized();
  if (stored.size() == scratch.size()) return stored;
  compressor_.decompress(stored, scratch);
  return scratch;
}

void PlaneCoder::write_exponents(ByteView plane, WireWriter& out) {
  const bool paired = exponents_.pack(plane);
  out.fixed<uint8_t>(paired ? exponents_.top : 0);
  if (!paired) return write_plane(plane, out);
  if (write_huffman_frame(exponents_.pairs, frame_)) {
    out.sized(frame_);
  } else {
    write_plane(exponents_.pairs, out);
  }
  out.sized(exponents_.outliers);
}

ByteView PlaneCoder::read_exponents(WireReader& in, MutableByteView scratch) {
  exponents_.top = in.fixed<uint8_t>();
  if (exponents_.top == 0) return read_plane(in, scratch);
  const ByteView pairs = read_plane(in, exponents_.pairs.reset(scratch.size() / 2));
  exponents_.outliers.clear();
  exponents_.outliers.append(in.sized());
  if (pairs.data() != exponents_.pairs.data()) std::ranges::copy(pairs, exponents_.pairs.begin());
  exponents_.unpack(scratch);
  return scratch;
}

void PlaneCoder::encode(ByteView lanes, DType dtype, WireWriter& out, uint64_t* remainder) {
  const unsigned width = traits(dtype).lane_bytes;
  while (!lanes.empty()) {
    const size_t count = std::min(kStripLanes, lanes.size() / width);
    const MutableByteView planes = planes_.reset(count * width);
    if (remainder != nullptr) {
      *remainder = crc::join(*remainder, kernels::active().remainder(lanes.first(planes.size())),
                             planes.size());
    }
    kernels::active().lanes(width).split(lanes.data(), count, rotation(dtype), planes.data());
    for (size_t k = 0; k < width; ++k) {
      const ByteView plane = planes.subspan(k * count, count);
      if (holds_exponents(dtype, k)) {
        write_exponents(plane, out);
      } else {
        write_plane(plane, out);
      }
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
      const MutableByteView room = scratch.subspan(k * count, count);
      planes[k] =
          (holds_exponents(dtype, k) ? read_exponents(in, room) : read_plane(in, room)).data();
    }
    kernels::active().lanes(width).join(planes.data(), count, rotation(dtype), lanes.data());
    lanes = lanes.subspan(count * width);
  }
}

}  // namespace weightpulse
