#include "checkpoint/safetensors.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/buffer.h"
#include "base/text.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;

struct Entry {
  TensorInfo tensor;
  std::string dtype;
  std::vector<uint64_t> range;
  unsigned fields = 0;  ///< A bit for each field seen.
};

[[noreturn]] void refuse_incomplete(const Entry& entry) {
  throw CorruptData(
      concat("tensor ", quote(entry.tensor.name), " needs a dtype, a shape and two data_offsets"));
}

/// Collects the entries as they stream by. A tree of a 100 MB header would take gigabytes, and
/// would hide repeated names.
class HeaderParser final : public json::json_sax_t {
 public:
  std::vector<Entry> entries;
  Metadata metadata;

  bool null() override { return (depth_ == 1 && in_metadata_) || in_dtype() || other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(int64_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return other_value();
  }
  bool binary(json::binary_t& /*value*/) override { return other_value(); }

  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || (field_ != kShape && field_ != kRange)) return other_value();
    std::vector<uint64_t>& list =
        field_ == kShape ? entries.back().tensor.shape : entries.back().range;
    if (list.size() == kMaxDimensions)
      refuse(concat("passes the limit of ", kMaxDimensions, " dimensions"));
    list.push_back(value);
    return true;
  }
  bool string(std::string& value) override {
    if (depth_ == 2 && in_metadata_) {
      metadata[metadata_key_] = std::move(value);
      return true;
    }
    if (depth_ == 2 && in_list_) take_field(kDType);
    if (depth_ != 2 || field_ != kDType) return other_value();
    entries.back().dtype = value;
    return true;
  }
  bool start_object(size_t /*size*/) override {
    if (depth_ == 2 && in_list_) take_field(kDType);
    return enter(depth_ < 2 || (depth_ == 2 && field_ == kDType));
  }
  bool start_array(size_t /*size*/) override {
    // The reference reader also takes an entry as a list of its three fields.
    if (depth_ == 1 && !in_metadata_) return enter(in_list_ = true);
    if (depth_ == 2 && in_list_) take_field(field_ == kDType ? kShape : kRange);
    return enter(depth_ == 2 && (field_ == kShape || field_ == kRange));
  }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(std::string& name) override {
    if (depth_ == 1) {
      in_metadata_ = name == "__metadata__";
      in_list_ = false;
      field_ = kUnknown;
      if (!entries.empty() && entries.back().fields != kAllFields)
        refuse_incomplete(entries.back());
      if (!in_metadata_) entries.emplace_back().tensor.name = name;
    } else if (in_metadata_) {
      metadata_key_ = name;
    } else if (depth_ == 2) {
      take_field(field_named(name));
    } else if (in_dtype()) {
      if (!entries.back().dtype.empty()) refuse("has two dtypes");
      entries.back().dtype = name;
    }
    return true;
  }
  bool parse_error(size_t position, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    throw CorruptData(concat("its header is not valid JSON near byte ", position));
  }

  static constexpr unsigned kAllFields = 7;

 private:
  enum Field : uint8_t { kUnknown = 0, kDType = 1, kShape = 2, kRange = 4 };

  static Field field_named(std::string_view name) {
    if (name == "dtype") return kDType;
    if (name == "shape") return kShape;
    return name == "data_offsets" ? kRange : kUnknown;
  }
  /// The reference reader also takes a dtype as {"F16": null}.
  bool in_dtype() const { return depth_ == 3 && field_ == kDType; }

  void take_field(Field field) {
    const unsigned seen = entries.back().fields;
    if ((seen & field) != 0 || (in_list_ && seen != field - 1U))
      refuse("repeats a field, or has one out of place");
    entries.back().fields |= field_ = field;
  }

  [[noreturn]] void refuse(std::string_view why) const {
    if (depth_ == 0) throw CorruptData("its header is not a JSON object");
    throw CorruptData(concat(
        in_metadata_ ? "its metadata" : "tensor " + quote(entries.back().tensor.name), " ", why));
  }
  /// Anything may stand under a field that we do not know.
  bool other_value() const {
    if (depth_ < 2 || in_metadata_ || in_list_ || field_ != kUnknown)
      refuse("has a value of the wrong type");
    return true;
  }
  bool enter(bool expected) {
    if (!expected) other_value();
    if (++depth_ > kMaxNesting)
      refuse(concat("is nested too deeply: the limit is ", kMaxNesting, " levels"));
    return true;
  }
  bool leave() {
    --depth_;
    return true;
  }

  size_t depth_ = 0;
  bool in_metadata_ = false;
  std::string metadata_key_;
  bool in_list_ = false;
  Field field_ = kUnknown;
};

void check_entry(Entry& entry, const std::string& label) {
  const std::string name = quote(entry.tensor.name);
  if (entry.fields != HeaderParser::kAllFields || entry.range.size() != 2) refuse_incomplete(entry);
  const std::optional<DType> dtype = find_dtype(entry.dtype);
  if (!dtype)
    throw UnsupportedFormat(
        concat(label, ": tensor ", name, " has the unknown dtype ", quote(entry.dtype)));
  entry.tensor.dtype = *dtype;
  if (entry.range[1] < entry.range[0] || entry.range[1] - entry.range[0] != entry.tensor.bytes()) {
    throw CorruptData(concat("tensor ", name, " is ", describe(entry.tensor),
                             ", which does not fit bytes ", entry.range[0], " to ",
                             entry.range[1]));
  }
}

FileHeader parse(const Blob& file, ByteView start, const std::string& label) {
  const uint64_t size = file.size();
  if (size < 8) throw CorruptData(size == 0 ? "it is empty" : "it is cut short");
  const bool is_unfinished =
      as_text(start).substr(kUnfinishedMarkOffset).starts_with(kUnfinishedMark);
  const uint64_t length =
      is_unfinished ? load<uint32_t>(start.data()) : load<uint64_t>(start.data());
  if (length == 0) throw CorruptData("it starts with zeros, as an unfinished copy does");
  if (length > kMaxHeaderBytes)
    throw CorruptData(
        concat("its header claims ", length, " bytes; the limit is ", kMaxHeaderBytes));
  if (length > size - 8) throw CorruptData("it is cut short inside its header");
  FileHeader header;
  header.raw.resize(8 + length);
  file.read(0, header.raw);
  store<uint64_t>(header.raw.data(), length);
  header.is_unfinished = is_unfinished;
  HeaderParser parser;
  const std::string_view text = as_text(header.raw).substr(8);
  // This JSON parser would skip a byte order mark and stop at a NUL. The reference reader does
  // neither.
  if (skip_bom(text) != text || text.find('\0') != std::string_view::npos)
    throw CorruptData("its header is not valid JSON");
  json::sax_parse(text, &parser);
  header.metadata = std::move(parser.metadata);

  std::vector<Entry>& entries = parser.entries;
  for (Entry& entry : entries) check_entry(entry, label);
  std::ranges::sort(entries, {}, &Entry::range);
  uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.range[0] != std::exchange(end, entry.range[1])) {
      throw CorruptData(
          concat("tensor ", quote(entry.tensor.name), " overlaps another or follows a hole"));
    }
  }
  if (const uint64_t data = size - header.raw.size(); data != end) {
    throw CorruptData(concat(data < end ? "it is cut short: " : "it has trailing bytes: ",
                             "its tensors take ", end, " bytes, but ", data, " follow the header"));
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) -> auto& { return entry.tensor.name; });
  for (Entry& entry : entries) {
    if (!header.tensors.empty() && header.tensors.back().name == entry.tensor.name) {
      throw CorruptData(concat("tensor ", quote(entry.tensor.name), " appears twice"));
    }
    header.tensors.push_back(std::move(entry.tensor));
    header.places.push_back({header.raw.size() + entry.range[0]});
  }
  return header;
}

}  // namespace

FileHeader read_safetensors_header(const Blob& file, const std::string& label) {
  Bytes start(std::min<uint64_t>(64, file.size()));
  file.read(0, start);
  const auto damaged = [&](const Error& error) {
    // A real header's length can begin like another format's signature, but has zeros in its upper
    // half.
    if (start.size() < 8 || load<uint32_t>(&start[4]) != 0)
      refuse_lookalikes(as_text(start), label, "safetensors");
    if (as_text(start).starts_with("PK\x03\x04"))
      refuse_lookalikes(as_text(start), label, "safetensors");
    return CorruptData(concat(label, " is not a valid safetensors file: ", error.what(),
                              "; copy or save it again"));
  };
  try {
    return parse(file, start, label);
  } catch (const CorruptData& error) {
    throw damaged(error);
  } catch (const InvalidArgument& error) {
    throw damaged(error);
  }
}

std::vector<FileHeader> make_safetensors_headers(const Schema& tensors, const Metadata& metadata) {
  std::vector<size_t> order = no_ties(tensors.size());
  std::ranges::stable_sort(order, std::greater(),
                           [&](size_t t) { return traits(tensors[t].dtype).bits; });
  FileHeader header = {Bytes(8), tensors, std::vector<FilePlace>(tensors.size()), metadata};
  // transformers refuses a file whose metadata names no framework.
  header.metadata.try_emplace("format", "pt");
  std::string text = R"({"__metadata__":)" + json(header.metadata).dump();
  uint64_t end = 0;
  for (const size_t t : order) {
    header.places[t].offset = std::exchange(end, end + tensors[t].bytes());
    const json entry = {{"dtype", to_string(tensors[t].dtype)},
                        {"shape", tensors[t].shape},
                        {"data_offsets", {header.places[t].offset, end}}};
    text += concat(",", json(tensors[t].name).dump(), ":", entry.dump());
  }
  text += "}";
  text.resize(divide_up(text.size(), 8) * 8, ' ');
  if (text.size() > kMaxHeaderBytes) {
    if (tensors.size() == 1)
      throw InvalidArgument("a tensor's name is longer than a safetensors file can hold");
    const auto middle = tensors.begin() + std::ssize(tensors) / 2;
    std::vector<FileHeader> headers = make_safetensors_headers({tensors.begin(), middle}, metadata);
    std::ranges::move(make_safetensors_headers({middle, tensors.end()}, metadata),
                      std::back_inserter(headers));
    return headers;
  }
  store<uint64_t>(header.raw.data(), text.size());
  header.raw.insert(header.raw.end(), text.begin(), text.end());
  for (FilePlace& place : header.places) place.offset += header.raw.size();
  std::vector<FileHeader> headers;
  headers.push_back(std::move(header));
  return headers;
}

}  // namespace weightpulse
