#include "checkpoint/gguf.h"

#include <weightpulse/error.h>

#include <set>

#include "base/buffer.h"
#include "base/text.h"
#include "checkpoint/gguf_types.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxGgufHeaderBytes = 100'000'000;
constexpr uint64_t kMaxKeys = 65'536;
constexpr size_t kMaxKeyBytes = 65'535;
constexpr uint64_t kLongArray = 1024;

enum ValueType : uint8_t { kU16 = 2, kU32 = 4, kI32 = 5, kString = 8, kArray = 9 };
/// The size of a value, by its type's number. Strings and arrays have no fixed size.
constexpr std::array<uint8_t, 13> kValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

uint64_t round_up(uint64_t value, uint64_t unit) { return divide_up(value, unit) * unit; }

/// Walks a GGUF header, either in the file or in the tensor that stands for the header, and records
/// how offsets in the two correspond. A vocabulary takes megabytes, so only a window of the header
/// is ever in memory.
class Cursor {
 public:
  Cursor(const Blob& blob, bool is_tensor)
      : blob_(blob), size_(blob.size()), is_tensor_(is_tensor) {}

  bool is_big_endian = false;

  uint64_t offset() const { return extents_.back().offset + extents_.back().size; }
  uint64_t at() const { return extents_.back().at + extents_.back().size; }
  const std::vector<FilePlace::Extent>& extents() const { return extents_; }

  /// Throws unless `count` items of `unit` bytes can follow.
  void expect(uint64_t count, uint64_t unit) const {
    if (position() > size_ || count > (size_ - position()) / unit)
      throw CorruptData("it is cut short inside its header, or that claims more than it has");
    if (count > (kMaxGgufHeaderBytes - offset()) / unit)
      throw CorruptData(concat("its header passes the limit of ", kMaxGgufHeaderBytes, " bytes"));
  }
  void skip(uint64_t count, uint64_t unit = 1) {
    expect(count, unit);
    extents_.back().size += count * unit;
  }
  uint64_t number(unsigned bytes) {
    const ByteView raw = take(bytes);
    uint64_t value = 0;
    for (unsigned i = 0; i < bytes; ++i)
      value = value << 8 | raw[is_big_endian ? i : bytes - 1 - i];
    return value;
  }
  std::string name() {
    const uint64_t size = number(8);
    expect(size, 1);
    if (size > kMaxKeyBytes) throw CorruptData(concat("it has a name of ", size, " bytes"));
    std::string text(as_text(take(size)));
    if (!is_utf8(text)) throw CorruptData(concat("the name ", quote(text), " is not UTF-8"));
    return text;
  }
  /// What follows starts a page of the tensor, and so stays put when an earlier value grows.
  void start_page() { extents_.push_back({round_up(at(), kPageBytes), offset(), 0}); }

 private:
  uint64_t position() const { return is_tensor_ ? at() : offset(); }

  ByteView take(size_t count) {
    const uint64_t start = position();
    skip(count);
    if (start + count > window_start_ + window_.size()) {
      window_start_ = start;
      blob_.read(start, window_.reset(std::min<uint64_t>(kMaxKeyBytes, size_ - start)));
    }
    return ByteView(window_).subspan(start - window_start_, count);
  }

  const Blob& blob_;
  const uint64_t size_;
  const bool is_tensor_;
  std::vector<FilePlace::Extent> extents_ = {{0, kGgufMagic.size(), 0}};
  Buffer<uint8_t> window_;
  uint64_t window_start_ = 0;
};

void skip_values(Cursor& in, uint64_t type, uint64_t count, size_t depth) {
  if (count == 0) return;
  if (type >= kValueBytes.size()) throw CorruptData(concat("a value has the unknown type ", type));
  if (depth > kMaxNesting)
    throw CorruptData(concat("its arrays are nested deeper than ", kMaxNesting, " levels"));
  if (kValueBytes[type] != 0) return in.skip(count, kValueBytes[type]);
  for (in.expect(count, 8); count != 0; --count) {
    if (type == kString) {
      in.skip(in.number(8));
      continue;
    }
    const uint64_t inner = in.number(4);
    const uint64_t length = in.number(8);
    if (length >= kLongArray) in.start_page();
    skip_values(in, inner, length, depth + 1);
  }
}

void read_version(Cursor& in) {
  uint64_t version = in.number(4);
  in.is_big_endian = version != 0 && version % (1 << 16) == 0;
  if (in.is_big_endian) version = __builtin_bswap32(version);
  if (version != 2 && version != 3)
    throw UnsupportedFormat(concat("it is GGUF version ", version, "; 2 and 3 are known"));
}

/// Returns the alignment.
uint64_t read_keys(Cursor& in, uint64_t count, GgufHeader& header) {
  in.expect(count, 13);
  if (count > kMaxKeys) throw CorruptData(concat("it has more than ", kMaxKeys, " keys"));
  uint64_t alignment = 32;
  for (std::set<std::string> keys; count != 0; --count) {
    const auto [key, is_new] = keys.insert(in.name());
    if (!is_new) throw CorruptData(concat("the key ", quote(*key), " appears twice"));
    const uint64_t type = in.number(4);
    const bool is_number = type == kU16 || type == kU32 || type == kI32;
    if (*key == "general.alignment") {
      alignment = type == kU32 ? in.number(4) : 0;
      if (!std::has_single_bit(alignment))
        throw CorruptData("general.alignment is not a uint32 that is a power of two");
    } else if (is_number && *key == "split.count") {
      header.split_count = std::max<uint64_t>(in.number(kValueBytes[type]), 1);
    } else if (is_number && *key == "split.no") {
      header.split_number = in.number(kValueBytes[type]) + 1;
    } else {
      skip_values(in, type, 1, 0);
    }
  }
  return alignment;
}

struct Listed {
  TensorInfo tensor;
  FilePlace place;
};

/// Reads one entry of the list of tensors. The result's offset counts from the start of the tensor
/// data, not of the file.
Listed read_listed(Cursor& in, FileHeader& header) {
  TensorInfo tensor = {in.name()};
  check_name(tensor.name);
  const uint64_t dimensions = in.number(4);
  if (dimensions > kMaxDimensions)
    throw CorruptData(concat("tensor ", quote(tensor.name), " has ", dimensions, " dimensions"));
  tensor.shape.resize(dimensions);
  for (size_t d = dimensions; d-- > 0;) tensor.shape[d] = in.number(8);
  const uint64_t number = in.number(4);
  const GgufType* type = find_gguf_type(number);
  if (type == nullptr)
    throw UnsupportedFormat(
        concat("tensor ", quote(tensor.name), " has the unknown type ", number));
  tensor.dtype = in.is_big_endian ? DType::kU8 : type->dtype;
  if (tensor.dtype == DType::kU8) {
    if (tensor.shape.empty()) tensor.shape = {1};
    uint64_t& row = tensor.shape.back();
    if (row % type->block_elements != 0 || row > kMaxWeightBytes) {
      throw CorruptData(concat("tensor ", quote(tensor.name), " has rows of ", row,
                               " elements, which are no whole blocks of ", type->name));
    }
    row = row / type->block_elements * type->block_bytes;
    header.types[tensor.name] = type->name;
  }
  return {std::move(tensor), {in.number(8)}};
}

/// Adds `start` to each tensor's offset, and returns the gaps between the tensors. The final gap
/// has size 0, and lies after the last tensor.
std::vector<FilePlace::Extent> place_tensors(std::vector<Listed>& listed, uint64_t start) {
  std::ranges::stable_sort(listed, {}, [](const Listed& each) { return each.place.offset; });
  std::vector<FilePlace::Extent> gaps = {{0, start, 0}};
  for (auto& [tensor, place] : listed) {
    if (place.offset > kMaxWeightBytes || tensor.bytes() > kMaxWeightBytes)
      throw CorruptData(concat("tensor ", quote(tensor.name), " lies beyond any file"));
    place.offset += start;
    if (tensor.bytes() == 0) continue;
    if (place.offset < gaps.back().offset)
      throw CorruptData(concat("tensor ", quote(tensor.name), " overlaps another"));
    gaps.back().size = place.offset - gaps.back().offset;
    gaps.push_back({gaps.back().at + gaps.back().size, place.offset + tensor.bytes(), 0});
  }
  return gaps;
}

/// The size of the header's tensor. It has spare room, so that a longer name or template seldom
/// changes the list of tensors.
uint64_t header_tensor_bytes(uint64_t used) {
  return round_up(used, std::max<uint64_t>(64 << 10, std::bit_floor(used) / 8));
}

/// `goes_on` tells whether the file has bytes after an offset. `size_of` gives the file's size,
/// from the gap after the last tensor.
GgufHeader parse(Cursor in, size_t number, const std::function<bool(uint64_t)>& goes_on,
                 const std::function<uint64_t(const FilePlace::Extent&)>& size_of) {
  GgufHeader header = {{{kGgufMagic.begin(), kGgufMagic.end()}}};
  read_version(in);
  const uint64_t tensors = in.number(8);
  const uint64_t keys = in.number(8);
  in.expect(tensors, 24);
  if (tensors > kMaxTensors)
    throw CorruptData(concat("it has more than ", kMaxTensors, " tensors"));
  const uint64_t alignment = read_keys(in, keys, header);
  std::vector<Listed> listed;
  while (listed.size() < tensors) listed.push_back(read_listed(in, header.file));

  // A file that holds only a vocabulary may end right after its last key, with no padding.
  if (!listed.empty() || in.offset() % alignment == 0 || goes_on(in.offset())) {
    in.skip(round_up(in.offset(), alignment) - in.offset());
    std::vector<FilePlace::Extent> gaps = place_tensors(listed, in.offset());
    gaps.back().size = size_of(gaps.back()) - gaps.back().offset;
    const uint64_t padding = gaps.back().at + gaps.back().size;
    listed.push_back({{gguf_padding_name(number), DType::kU8, {padding}}, {0, std::move(gaps)}});
  }
  listed.push_back(
      {{gguf_header_name(number), DType::kU8, {header_tensor_bytes(in.at())}}, {0, in.extents()}});
  std::ranges::sort(listed, {}, [](const Listed& each) -> auto& { return each.tensor.name; });
  for (auto& [tensor, place] : listed) {
    if (!header.file.tensors.empty() && header.file.tensors.back().name == tensor.name)
      throw CorruptData(concat("tensor ", quote(tensor.name), " appears twice"));
    header.file.tensors.push_back(std::move(tensor));
    header.file.places.push_back(std::move(place));
  }
  return header;
}

GgufHeader parse_labelled(const std::string& label, const std::function<GgufHeader()>& parse_it) {
  try {
    return parse_it();
  } catch (const UnsupportedFormat& error) {
    throw UnsupportedFormat(concat(label, " cannot be read: ", error.what()));
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kCorruptData && error.kind() != ErrorKind::kInvalidArgument)
      throw;
    throw CorruptData(concat(label, " is not a valid GGUF file: ", error.what()));
  }
}

}  // namespace

std::string gguf_header_name(size_t file) { return concat("weightpulse.gguf.", file, ".header"); }
std::string gguf_padding_name(size_t file) { return concat("weightpulse.gguf.", file, ".padding"); }

size_t count_gguf_files(const Schema& schema) {
  size_t count = 0;
  while (find_tensor(schema, gguf_header_name(count + 1))) ++count;
  return count;
}

GgufHeader read_gguf_header(const Blob& file, size_t number, const std::string& label) {
  const uint64_t size = file.size();
  Bytes start(std::min<uint64_t>(64, size));
  file.read(0, start);
  const bool is_unfinished = as_text(start).starts_with(kUnfinishedGgufMagic);
  const bool has_magic = is_unfinished || as_text(start).starts_with(kGgufMagic);
  if (!has_magic) refuse_lookalikes(as_text(start), label, "GGUF");
  GgufHeader header = parse_labelled(label, [&] {
    if (!has_magic) throw CorruptData(size == 0 ? "it is empty" : "it does not start with GGUF");
    return parse(
        Cursor(file, false), number, [&](uint64_t end) { return end != size; },
        [&](const FilePlace::Extent& last) {
          if (size < last.offset)
            throw CorruptData(concat("it is cut short: its tensors end at byte ", last.offset,
                                     ", but it has ", size));
          return size;
        });
  });
  header.file.is_unfinished = is_unfinished;
  return header;
}

GgufHeader read_gguf_header_tensor(const Blob& tensor, size_t number,
                                   std::optional<uint64_t> padding) {
  return parse_labelled(concat("the result's file ", number), [&] {
    return parse(
        Cursor(tensor, true), number, [&](uint64_t /*end*/) { return padding.has_value(); },
        [&](const FilePlace::Extent& last) {
          if (padding.value_or(0) < last.at) throw CorruptData("its padding is too short");
          return last.offset + padding.value_or(0) - last.at;
        });
  });
}

}  // namespace weightpulse
