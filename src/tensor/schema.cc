#include "tensor/schema.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/crypto.h"
#include "base/text.h"
#include "base/wire.h"
#include "kernels/crc.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

void list_some(std::string& out, std::string_view heading, const std::vector<std::string>& items) {
  constexpr size_t kShown = 5;
  if (items.empty()) return;
  out += concat("; ", heading, ": ");
  for (size_t i = 0; i < std::min(items.size(), kShown); ++i)
    out += (i == 0 ? "" : ", ") + items[i];
  if (items.size() > kShown) out += concat(" and ", items.size() - kShown, " more");
}

void check_tensor_limits(const TensorInfo& tensor) {
  if (tensor.shape.size() > kMaxDimensions)
    throw InvalidArgument(concat("tensor ", quote(tensor.name), " passes the limit of ",
                                 kMaxDimensions, " dimensions"));
  if (tensor.bytes() > kMaxWeightBytes)
    throw InvalidArgument(concat("tensor ", quote(tensor.name), " passes the limit of ",
                                 kMaxWeightBytes >> 40, " TiB"));
}

}  // namespace

Ties no_ties(size_t count) {
  Ties ties(count);
  std::iota(ties.begin(), ties.end(), 0);
  return ties;
}

Ties common_ties(const Ties& a, const Ties& b) {
  Ties ties(a.size());
  std::map<std::pair<size_t, size_t>, size_t> first;
  for (size_t t = 0; t < ties.size(); ++t) {
    // Most tensors are first in their group in `a`, or agree in `b` with that first tensor.
    ties[t] = b[a[t]] == b[t] ? a[t] : first.try_emplace({a[t], b[t]}, t).first->second;
  }
  return ties;
}

std::vector<Cell> cells_of(const Schema& schema, const Ties& ties) {
  std::vector<Cell> cells;
  for (size_t t = 0; t < schema.size(); ++t) {
    const uint64_t size = ties[t] == t ? schema[t].bytes() : 0;
    for (uint64_t offset = 0; offset < size; offset += kCellBytes) {
      cells.push_back({t, offset, std::min<uint64_t>(kCellBytes, size - offset)});
    }
  }
  return cells;
}

uint64_t untied_bytes(const Schema& schema, const Ties& ties) {
  uint64_t total = 0;
  for (size_t t = 0; t < schema.size(); ++t) total += ties[t] == t ? schema[t].bytes() : 0;
  return total;
}

uint64_t untied_elements(const Schema& schema, const Ties& ties) {
  uint64_t total = 0;
  for (size_t t = 0; t < schema.size(); ++t) total += ties[t] == t ? schema[t].elements() : 0;
  return total;
}

void write_tensor_info(const TensorInfo& tensor, WireWriter& out) {
  out.sized(as_bytes(tensor.name));
  out.sized(as_bytes(to_string(tensor.dtype)));
  out.varint(tensor.shape.size());
  for (const uint64_t extent : tensor.shape) out.varint(extent);
}

void read_next_tensor(WireReader& in, Schema& schema) {
  if (schema.size() == kMaxTensors)
    throw CorruptData(concat("it passes the limit of ", kMaxTensors, " tensors"));
  TensorInfo tensor;
  tensor.name = as_text(in.sized());
  if (!is_utf8(tensor.name) || tensor.name == "__metadata__") {
    throw CorruptData(concat(quote(tensor.name), " is not a tensor name"));
  }
  const std::string_view dtype_name = as_text(in.sized());
  const std::optional<DType> dtype = find_dtype(dtype_name);
  if (!dtype)
    throw CorruptData(
        concat("tensor ", quote(tensor.name), " has the unknown dtype ", quote(dtype_name)));
  tensor.dtype = *dtype;
  const uint64_t dimensions = std::min<uint64_t>(in.varint(), kMaxDimensions + 1);
  while (tensor.shape.size() < dimensions) tensor.shape.push_back(in.varint());
  try {
    check_tensor_limits(tensor);
  } catch (const InvalidArgument& error) {
    throw CorruptData(error.what());
  }
  if (!schema.empty() && schema.back().name >= tensor.name) {
    throw CorruptData(concat("tensor ", quote(tensor.name), " is repeated or out of order"));
  }
  schema.push_back(std::move(tensor));
}

void check_name(const std::string& name) {
  if (!is_utf8(name)) throw InvalidArgument(concat("the name ", quote(name), " is not UTF-8"));
  if (name == "__metadata__")
    throw InvalidArgument("the name \"__metadata__\" is reserved by the safetensors format");
}

void check_limits(const Schema& schema) {
  if (schema.size() > kMaxTensors)
    throw InvalidArgument(concat(schema.size(), " tensors pass the limit of ", kMaxTensors));
  uint64_t bytes = 0;
  uint64_t name_bytes = 0;
  for (const TensorInfo& tensor : schema) {
    check_tensor_limits(tensor);
    bytes += tensor.bytes();
    name_bytes += tensor.name.size();
    if (bytes > kMaxWeightBytes)
      throw InvalidArgument(
          concat("the weights pass the limit of ", kMaxWeightBytes >> 40, " TiB"));
  }
  if (name_bytes > kMaxNameBytes)
    throw InvalidArgument(
        concat("the names of the tensors pass the limit of ", kMaxNameBytes >> 20, " MiB"));
}

std::optional<size_t> find_tensor(const Schema& schema, std::string_view name) {
  const auto found = std::ranges::lower_bound(schema, name, {}, &TensorInfo::name);
  if (found == schema.end() || found->name != name) return std::nullopt;
  return found - schema.begin();
}

std::string describe(const TensorInfo& tensor) {
  std::string text = concat(to_string(tensor.dtype), "[");
  for (size_t i = 0; i < tensor.shape.size(); ++i)
    text += concat(i == 0 ? "" : ", ", tensor.shape[i]);
  return text + "]";
}

void check_same_schema(const Schema& expected, std::string_view expected_label,
                       const Schema& actual, std::string_view actual_label) {
  if (expected == actual) return;
  std::vector<std::string> missing;
  std::vector<std::string> extra;
  std::vector<std::string> different;
  auto want = expected.begin();
  auto have = actual.begin();
  while (want != expected.end() || have != actual.end()) {
    if (have == actual.end() || (want != expected.end() && want->name < have->name)) {
      missing.push_back(quote((want++)->name));
    } else if (want == expected.end() || have->name < want->name) {
      extra.push_back(quote((have++)->name));
    } else {
      if (*want != *have) {
        different.push_back(
            concat(quote(want->name), " is ", describe(*have), ", not ", describe(*want)));
      }
      ++want;
      ++have;
    }
  }
  std::string message =
      concat("the tensors of ", actual_label, " differ from those of ", expected_label);
  list_some(message, "missing", missing);
  list_some(message, "extra", extra);
  list_some(message, "different", different);
  if (!missing.empty() && !extra.empty())
    message += "; if only the names differ, pass the model itself at both ends, or a transform";
  throw SchemaMismatch(message);
}

std::vector<uint64_t> tensor_crcs(const Schema& schema, const Ties& ties,
                                  const std::vector<uint64_t>& remainders) {
  std::vector<uint64_t> joined(schema.size());
  auto next = remainders.begin();
  for (const Cell& cell : cells_of(schema, ties)) {
    joined[cell.tensor] = crc::join(joined[cell.tensor], *next++, cell.size);
  }
  std::map<uint64_t, uint64_t> crc_of_zeros;  // A cache: sizes repeat, and each CRC is slow.
  for (size_t t = 0; t < schema.size(); ++t) {
    const auto [zeros, is_new] = crc_of_zeros.try_emplace(schema[t].bytes());
    if (is_new) zeros->second = crc::finish(0, zeros->first);
    joined[t] = ties[t] == t ? joined[t] ^ zeros->second : joined[ties[t]];
  }
  return joined;
}

Digest digest_of(const Schema& schema, const std::vector<uint64_t>& crcs) {
  Buffer<uint8_t> table;
  WireWriter out(table);
  out.sized(as_bytes("weightpulse digest 1"));
  for (size_t t = 0; t < schema.size(); ++t) {
    write_tensor_info(schema[t], out);
    out.fixed(crcs[t]);
  }
  return {sha256(table)};
}

std::string Digest::hex() const { return to_hex(bytes); }

std::string short_hex(const Digest& digest) { return digest.hex().substr(0, 8); }

}  // namespace weightpulse
