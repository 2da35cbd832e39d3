#pragma once

#include <weightpulse/digest.h>

#include <optional>
#include <vector>

#include "base/wire.h"

namespace weightpulse {

/// Tensors in the byte order of their names.
using Schema = std::vector<TensorInfo>;

/// For each tensor, the index of the first tensor that it is tied to, or else its own index.
using Ties = std::vector<size_t>;

/// Tensors are cut into cells of this many bytes, counted from each tensor's start.
/// The cell is the unit of work for threads and the bound on scratch memory.
inline constexpr size_t kCellBytes = 2 << 20;

/// The limits on weights. Weights within these limits can be written, and read back.
inline constexpr size_t kMaxTensors = 2'000'000;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr uint64_t kMaxWeightBytes = uint64_t{1} << 44;
inline constexpr uint64_t kMaxNameBytes = 128 << 20;  ///< Of all the names together.

struct Cell {
  size_t tensor;
  uint64_t offset;
  size_t size;
};

Ties no_ties(size_t count);
/// Ties the tensors that `a` ties and that have equal entries in `b`, which may be any numbers.
Ties common_ties(const Ties& a, const Ties& b);

/// The cells of every tensor that is not tied to an earlier one, in order.
std::vector<Cell> cells_of(const Schema& schema, const Ties& ties);
/// The total size of the tensors that are not tied to an earlier tensor.
uint64_t untied_bytes(const Schema& schema, const Ties& ties);
uint64_t untied_elements(const Schema& schema, const Ties& ties);

void write_tensor_info(const TensorInfo& tensor, WireWriter& out);
/// Reads what `write_tensor_info` wrote and appends the tensor to `schema`. Throws CorruptData if
/// the tensor is invalid or out of order.
void read_next_tensor(WireReader& in, Schema& schema);

/// Throws InvalidArgument for a name that a safetensors file could not hold.
void check_name(const std::string& name);
/// Throws InvalidArgument, naming the limit, if `schema` passes one of the limits on weights.
void check_limits(const Schema& schema);

/// Where `name` lies in `schema`.
std::optional<size_t> find_tensor(const Schema& schema, std::string_view name);

/// Such as "BF16[4, 8]".
std::string describe(const TensorInfo& tensor);

/// Throws SchemaMismatch, listing the differences. The labels name the sides, as "the patch".
void check_same_schema(const Schema& expected, std::string_view expected_label,
                       const Schema& actual, std::string_view actual_label);

/// Each tensor's CRC, from the CRC remainder of each of `cells_of(schema, ties)`.
std::vector<uint64_t> tensor_crcs(const Schema& schema, const Ties& ties,
                                  const std::vector<uint64_t>& remainders);

Digest digest_of(const Schema& schema, const std::vector<uint64_t>& crcs);

/// The first digits, for messages.
std::string short_hex(const Digest& digest);

}  // namespace weightpulse
