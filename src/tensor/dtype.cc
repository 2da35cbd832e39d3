#include "tensor/dtype.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace weightpulse {
namespace {

// In the order of the enum.
constexpr std::array<DTypeTraits, 22> kDTypes = {{
    {"BOOL", "bool", 8, 1, 0},
    {"F4", "float4_e2m1fn_x2", 4, 1, 0},
    {"F6_E2M3", "F6_E2M3", 6, 1, 0},
    {"F6_E3M2", "F6_E3M2", 6, 1, 0},
    {"U8", "uint8", 8, 1, 0},
    {"I8", "int8", 8, 1, 0},
    {"F8_E5M2", "float8_e5m2", 8, 1, 5},
    {"F8_E4M3", "float8_e4m3fn", 8, 1, 4},
    {"F8_E8M0", "float8_e8m0fnu", 8, 1, 0},
    {"F8_E4M3FNUZ", "float8_e4m3fnuz", 8, 1, 4},
    {"F8_E5M2FNUZ", "float8_e5m2fnuz", 8, 1, 5},
    {"I16", "int16", 16, 2, 0},
    {"U16", "uint16", 16, 2, 0},
    {"F16", "float16", 16, 2, 5},
    {"BF16", "bfloat16", 16, 2, 8},
    {"I32", "int32", 32, 4, 0},
    {"U32", "uint32", 32, 4, 0},
    {"F32", "float32", 32, 4, 8},
    {"C64", "complex64", 64, 4, 8},
    {"F64", "float64", 64, 4, 0},
    {"I64", "int64", 64, 4, 0},
    {"U64", "uint64", 64, 4, 0},
}};

std::optional<DType> find_by(std::string_view DTypeTraits::* field, std::string_view name) {
  const auto* row = std::ranges::find(kDTypes, name, field);
  if (row == kDTypes.end()) return std::nullopt;
  return static_cast<DType>(row - kDTypes.begin());
}

uint64_t checked_product(uint64_t a, uint64_t b, const TensorInfo& tensor) {
  uint64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) {
    throw InvalidArgument(concat("the size of tensor ", quote(tensor.name), " overflows 64 bits"));
  }
  return product;
}

}  // namespace

const DTypeTraits& traits(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  if (index >= kDTypes.size()) throw InvalidArgument(concat("unknown dtype number ", index));
  return kDTypes[index];
}

unsigned element_bytes(DType dtype) { return std::max(1U, traits(dtype).bits / 8); }

std::optional<DType> find_dtype(std::string_view name) { return find_by(&DTypeTraits::name, name); }

std::string_view to_string(DType dtype) { return traits(dtype).name; }

std::string_view framework_name(DType dtype) { return traits(dtype).framework_name; }

DType parse_dtype(std::string_view name) {
  if (const auto dtype = find_by(&DTypeTraits::framework_name, name)) return *dtype;
  // Accepts what people type: upper or lower case, perhaps after a module such as "torch.".
  std::string typed = lower_case(trim(name.substr(name.rfind('.') + 1)));
  if (typed.starts_with("fp")) typed.erase(1, 1);
  if (typed == "half") return DType::kF16;
  const auto* row = std::ranges::find_if(kDTypes, [&](const DTypeTraits& each) {
    return typed == lower_case(each.name) || typed == each.framework_name;
  });
  if (row != kDTypes.end()) return static_cast<DType>(row - kDTypes.begin());
  throw InvalidArgument(
      concat("unknown dtype ", quote(name),
             "; weights need a dtype of the safetensors format, such as bfloat16"));
}

uint64_t TensorInfo::elements() const {
  uint64_t count = 1;
  for (const uint64_t extent : shape) count = checked_product(count, extent, *this);
  return count;
}

uint64_t TensorInfo::bytes() const {
  const uint64_t bits = checked_product(elements(), traits(dtype).bits, *this);
  if (bits % 8 != 0) {
    throw InvalidArgument(concat("tensor ", quote(name), " has ", elements(), " elements of ",
                                 to_string(dtype), ", which do not fill whole bytes"));
  }
  return bits / 8;
}

}  // namespace weightpulse
