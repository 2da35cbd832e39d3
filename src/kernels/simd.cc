// Highway compiles this file once for each instruction set, by including it again.

#include "base/buffer.h"
#include "kernels/simd_tables.h"

#define HWY_WANT_AVX3_DL
// The kernels need vectors whose size is known when compiling.
#define HWY_DISABLED_TARGETS \
  ~(HWY_AVX3_DL | HWY_AVX3 | HWY_AVX2 | HWY_SSE4 | HWY_NEON | HWY_EMU128 | HWY_SCALAR)

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/simd.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#if HWY_TARGET != HWY_EMU128 && HWY_TARGET != HWY_SCALAR

HWY_BEFORE_NAMESPACE();
namespace weightpulse::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using U8 = hn::ScalableTag<uint8_t>;
constexpr size_t kVectorBytes = hn::MaxLanes(U8());

// Going through bytes allows any alignment.
template <typename D>
HWY_INLINE hn::Vec<D> load_vector(D d, const uint8_t* from) {
  return hn::BitCast(d, hn::LoadU(hn::Repartition<uint8_t, D>(), from));
}

template <typename D>
HWY_INLINE void store_vector(hn::Vec<D> vector, D /*d*/, uint8_t* to) {
  const hn::Repartition<uint8_t, D> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, to);
}

#include "kernels/simd_classes.inc"
#include "kernels/simd_convert.inc"
#include "kernels/simd_count.inc"
#include "kernels/simd_crc.inc"
#include "kernels/simd_scan.inc"
// These build on the files above, so they come last.
#include "kernels/simd_dense.inc"
#include "kernels/simd_exponents.inc"
#include "kernels/simd_quantize.inc"

template <typename T>
constexpr LaneKernels kLanes = {compare<T>,      compare_by_class<T>, locate<T>, compare_dense<T>,
                                locate_dense<T>, remainder_change<T>, split<T>,  join<T>};

constexpr Kernels kTable = {
    "",          remainder,   cast<ToBf16>,   cast<ToF16>,
    count_bytes, find_values, pair_exponents, pack_codes,
    bound,       scale,       round,          {kLanes<uint8_t>, kLanes<uint16_t>, kLanes<uint32_t>},
};

}  // namespace
}  // namespace weightpulse::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif

#if HWY_ONCE

namespace weightpulse::kernels {
namespace {

int64_t supported_targets() {
  int64_t targets = hwy::SupportedTargets();
#if HWY_ARCH_X86 && HWY_MAJOR == 1 && HWY_MINOR == 0
  // Highway 1.0 also asks for AVX-VNNI, which no kernel uses and Zen 4 and Ice Lake lack.
  if ((targets & HWY_AVX3) != 0 && __builtin_cpu_supports("vpclmulqdq") &&
      __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
      __builtin_cpu_supports("avx512bitalg") && __builtin_cpu_supports("avx512vpopcntdq") &&
      __builtin_cpu_supports("gfni")) {
    targets |= HWY_AVX3_DL;
  }
#endif
  return targets;
}

std::vector<Kernels> supported_tables() {
  struct Candidate {
    int64_t target;
    std::string_view name;
    const Kernels* table;  ///< Null unless the target was compiled.
  };
  const Candidate candidates[] = {
      {HWY_AVX3_DL, "avx512-dl", HWY_CHOOSE_AVX3_DL(kTable)},
      {HWY_AVX3, "avx512", HWY_CHOOSE_AVX3(kTable)},
      {HWY_AVX2, "avx2", HWY_CHOOSE_AVX2(kTable)},
      {HWY_SSE4, "sse4", HWY_CHOOSE_SSE4(kTable)},
      {HWY_NEON, "neon", HWY_CHOOSE_NEON(kTable)},
  };
  const int64_t supported = supported_targets();
  std::vector<Kernels> tables;
  for (const Candidate& candidate : candidates) {
    if (candidate.table == nullptr || (supported & candidate.target) == 0) continue;
    tables.push_back(*candidate.table);
    tables.back().name = candidate.name;
  }
  tables.push_back(reference());
  return tables;
}

}  // namespace

const std::vector<Kernels>& available() {
  static const std::vector<Kernels> tables = supported_tables();
  return tables;
}

}  // namespace weightpulse::kernels

#endif
