#pragma once

#include <weightpulse/device.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace weightpulse {

#pragma GCC visibility push(default)

/// Every dtype of the safetensors format.
enum class DType : uint8_t {
  kBool,
  kF4,
  kF6E2M3,
  kF6E3M2,
  kU8,
  kI8,
  kF8E5M2,
  kF8E4M3,
  kF8E8M0,
  kF8E4M3Fnuz,
  kF8E5M2Fnuz,
  kI16,
  kU16,
  kF16,
  kBF16,
  kI32,
  kU32,
  kF32,
  kC64,
  kF64,
  kI64,
  kU64,
};

/// The safetensors name, such as "BF16".
std::string_view to_string(DType dtype);

/// The name that torch and NumPy use, such as "bfloat16".
std::string_view framework_name(DType dtype);

/// Takes a safetensors name ("BF16") or a framework's ("bfloat16"). Throws InvalidArgument.
DType parse_dtype(std::string_view name);

struct TensorInfo {
  std::string name;
  DType dtype = DType::kU8;
  std::vector<uint64_t> shape;  ///< Counts elements, also where they are narrower than a byte.

  /// Both throw InvalidArgument on overflow; `bytes` also if the tensor ends inside a byte.
  uint64_t elements() const;
  uint64_t bytes() const;
  bool operator==(const TensorInfo&) const = default;
};

/// A box of a tensor, and the strided memory that holds the box's elements. Where elements are
/// narrower than a byte, the last axis counts bytes.
struct Placement {
  std::string tensor;
  std::vector<uint64_t> offset;
  std::vector<uint64_t> shape;
  uint8_t* data = nullptr;
  std::vector<uint64_t> strides = {};   ///< In elements; row-major if empty.
  std::shared_ptr<Device> device = {};  ///< Null for host memory.
  /// If set, the box is cut from the tensor reshaped to this shape. Every second row of an 8 by 4
  /// tensor is then one box of the shape {4, 2, 4}, and any run of its elements is one box of {32}.
  /// All placements of one tensor must agree on this shape.
  std::vector<uint64_t> tensor_shape = {};

  bool operator==(const Placement&) const = default;
};

/// Borrowed little-endian, row-major bytes at any alignment.
/// Views with the same bytes, dtype and shape are tied: they are read, sent and written once.
template <typename Byte>
struct BasicTensor {
  TensorInfo info;
  std::span<Byte> data;
  std::shared_ptr<Device> device = {};  ///< Where `data` lies. Null for the host.
  /// Placements on `device` take the place of `data` for a tensor that is not row-major memory,
  /// such as a transposed tensor. Together, the placements must hold each element exactly once.
  std::shared_ptr<const std::vector<Placement>> placements{};  // With `= {}`, GCC 12 crashes.
};

using Tensor = BasicTensor<const uint8_t>;
using MutableTensor = BasicTensor<uint8_t>;

/// Named tensors in any order. Calls check them, and throw InvalidArgument for a repeated name,
/// a size that does not fit the shape, or mutable tensors that overlap without being tied.
using Weights = std::vector<Tensor>;
using MutableWeights = std::vector<MutableTensor>;

Weights read_only(const MutableWeights& weights);

/// Rounds F32 tensors to a narrower dtype, to nearest even; other dtypes pass unchanged.
/// The scales of quantised tensors stay F32 too. A NaN keeps its sign and leading payload bits and
/// becomes quiet.
struct Cast {
  DType dtype = DType::kF32;           ///< kBF16, kF16, or kF32 for no cast.
  std::vector<std::string> keep = {};  ///< Names or glob patterns of tensors that stay F32.

  /// Whether a tensor stays F32 by its name alone: the name matches `keep`, or `dtype` is narrower
  /// than F32 and the name is that of a quantisation scale.
  bool keeps(const std::string& name) const;
  /// The names of the scales among `tensors` that `keeps` misses, and that are recognised only by a
  /// quantised tensor beside them.
  std::vector<std::string> scales_by_context(const std::vector<TensorInfo>& tensors) const;
};

#pragma GCC visibility pop

}  // namespace weightpulse
