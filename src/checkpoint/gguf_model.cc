#include "checkpoint/gguf_model.h"

#include <weightpulse/error.h>

#include <iomanip>
#include <ranges>

#include "base/spool.h"
#include "base/text.h"
#include "checkpoint/gguf.h"

namespace weightpulse {
namespace {

std::string split_ending(size_t number, size_t count) {
  return concat(std::setfill('0'), "-", std::setw(5), number, "-of-", std::setw(5), count, ".gguf");
}

/// One tensor of a source, which is read in whole cells.
class TensorBlob final : public Blob {
 public:
  TensorBlob(const Source& source, size_t tensor)
      : reader_(source.reader()), tensor_(tensor), size_(source.schema()[tensor].bytes()) {}

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override {
    check_range(offset, out.size(), size_);
    while (!out.empty()) {
      const uint64_t start = offset - offset % kCellBytes;
      if (std::exchange(start_, start) != start)
        cell_ = reader_->read({tensor_, start, std::min<uint64_t>(kCellBytes, size_ - start)});
      const size_t count = std::min<uint64_t>(out.size(), start + cell_.size() - offset);
      std::copy_n(&cell_[offset - start], count, out.begin());
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  std::unique_ptr<Source::Reader> reader_;
  size_t tensor_;
  uint64_t size_;
  mutable uint64_t start_ = UINT64_MAX;
  mutable ByteView cell_;
};

}  // namespace

bool has_gguf_name(const fs::path& path) {
  return lower_case(path.extension().native()) == ".gguf";
}

bool is_meant_as_gguf(const File& file) {
  Bytes bytes(std::min<uint64_t>(file.size(), 9));
  file.read(0, bytes);
  const std::string_view start = as_text(bytes);
  return start.starts_with(kGgufMagic) || start.starts_with(kUnfinishedGgufMagic) ||
         (has_gguf_name(file.path()) && !start.ends_with('{'));
}

std::vector<std::string> gguf_file_names(const fs::path& first, size_t count) {
  const std::string name = first.filename();
  if (count == 1) return {name};
  const std::string ending = split_ending(1, count);
  if (!name.ends_with(ending)) {
    throw InvalidArgument(concat("the model is split into ", count, " GGUF files, so ", first,
                                 " will not do; name the first, which must end in ", ending));
  }
  std::vector<std::string> names;
  while (names.size() < count)
    names.push_back(name.substr(0, name.size() - ending.size()) +
                    split_ending(names.size() + 1, count));
  return names;
}

std::vector<std::string> gguf_file_names(const fs::path& first) {
  const std::string stem = first.stem();
  const uint64_t count = parse_number(split(stem, '-').back()).value_or(1);
  const bool is_split =
      count > 1 && count <= kMaxSplit && first.native().ends_with(split_ending(1, count));
  return gguf_file_names(first, is_split ? count : 1);
}

FilePlan plan_gguf(const Source& source, const fs::path& first) {
  const Schema& schema = source.schema();
  const size_t count = count_gguf_files(schema);
  FilePlan plan;
  Schema listed;
  for (const std::string& name : gguf_file_names(first, count)) {
    const size_t number = plan.files.size() + 1;
    const std::optional<size_t> padding = find_tensor(schema, gguf_padding_name(number));
    GgufHeader header = read_gguf_header_tensor(
        TensorBlob(source, *find_tensor(schema, gguf_header_name(number))), number,
        padding ? std::optional(schema[*padding].bytes()) : std::nullopt);
    if (header.split_count != count || header.split_number != number)
      throw CorruptData("the result's GGUF headers do not count its files");
    std::ranges::copy(header.file.tensors, std::back_inserter(listed));
    plan.files.push_back({name, "", std::move(header.file)});
  }
  std::ranges::sort(listed, {}, &TensorInfo::name);
  if (listed != schema) throw CorruptData("the result's GGUF headers do not list its tensors");
  plan.weights_names = {plan.files.front().name};
  return plan;
}

void replace_gguf_files(std::vector<PendingFile>& files) {
  for (PendingFile& file : files) file.close();
  if (files.size() > 1) {
    remove_file(files.front().path());
    sync_names(files.front().path().parent_path() / ".");
  }
  for (PendingFile& file : std::views::reverse(files)) file.replace();
}

void refuse_gguf_cast(const Schema& schema, const Cast& cast) {
  if (count_gguf_files(schema) != 0 && cast_schema(schema, cast) != schema)
    throw InvalidArgument("a GGUF file comes back byte for byte, so it cannot be cast to a dtype");
}

}  // namespace weightpulse
