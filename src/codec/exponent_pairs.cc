#include "codec/exponent_pairs.h"

#include <weightpulse/error.h>

#include "kernels/kernels.h"

namespace weightpulse {
namespace {

using kernels::kOutlier;

constexpr size_t kShortestPlane = 32 << 10;

uint8_t depth(uint8_t top, uint8_t exponent) { return std::min<uint8_t>(top - exponent, kOutlier); }

/// Calls `visit` with the index of each exponent that does not fit in a nibble. Such outliers are
/// rare, so whole stretches are ruled out by a loop that vectorizes.
template <typename Visit>
void for_each_outlier(ByteView plane, uint8_t top, Visit visit) {
  constexpr size_t kStretch = 64;
  for (size_t first = 0; first < plane.size(); first += kStretch) {
    const ByteView stretch = plane.subspan(first, std::min(kStretch, plane.size() - first));
    uint8_t deepest = 0;
    for (const uint8_t exponent : stretch) deepest = std::max<uint8_t>(deepest, top - exponent);
    for (size_t i = 0; deepest >= kOutlier && i < stretch.size(); ++i) {
      if (depth(top, stretch[i]) == kOutlier) visit(first + i);
    }
  }
}

}  // namespace

bool ExponentPairs::pack(ByteView plane) {
  if (plane.size() < kShortestPlane || plane.size() % 2 != 0) return false;
  outliers.clear();
  const kernels::Paired paired = kernels::active().pair_exponents(
      plane, pairs.reset(plane.size() / 2).data(), outliers.room(plane.size()));
  top = paired.top;
  outliers.extend(paired.outliers);
  return top != 0 && outliers.size() <= plane.size() / 128;
}

void ExponentPairs::unpack(MutableByteView plane) const {
  const ByteView in = pairs;
  const uint8_t largest = top;
  if (plane.size() != 2 * in.size())
    throw CorruptData("an odd number of exponents is stored in pairs");
  for (size_t i = 0; i < in.size(); ++i) plane[i] = largest - (in[i] & 15);
  for (size_t i = 0; i < in.size(); ++i) plane[in.size() + i] = largest - (in[i] >> 4);
  size_t count = 0;
  for_each_outlier(plane, largest, [&](size_t i) {
    if (count < outliers.size()) plane[i] = outliers[count];
    ++count;
  });
  if (count != outliers.size()) throw CorruptData("the outliers of a plane do not fit it");
}

}  // namespace weightpulse
