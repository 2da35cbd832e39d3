#include "checkpoint/header.h"

#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {

void FilePlace::for_each_stretch(uint64_t at, size_t size, const Visit& visit) const {
  if (!extents) return visit(offset + at, 0, size);
  const auto end_of = [](const Extent& extent) { return extent.at + extent.size; };
  for (auto next = std::ranges::upper_bound(*extents, at, {}, end_of);
       next != extents->end() && next->at < at + size; ++next) {
    const uint64_t start = std::max(at, next->at);
    visit(next->offset + start - next->at, start - at, std::min(at + size, end_of(*next)) - start);
  }
}

void FilePlace::read(const Blob& file, uint64_t at, MutableByteView out) const {
  if (extents) std::ranges::fill(out, 0);
  for_each_stretch(at, out.size(), [&](uint64_t from, size_t skip, size_t size) {
    file.read(from, out.subspan(skip, size));
  });
}

void FilePlace::check_fits(uint64_t at, ByteView bytes) const {
  size_t done = 0;
  const Visit check_before = [&](uint64_t /*offset*/, size_t skip, size_t size) {
    if (std::ranges::any_of(bytes.subspan(done, skip - done), std::identity()))
      throw CorruptData("the result has bytes for which its file has no place");
    done = skip + size;
  };
  for_each_stretch(at, bytes.size(), check_before);
  check_before(0, bytes.size(), 0);
}

void refuse_lookalikes(std::string_view start, const std::string& label, std::string_view format) {
  constexpr std::string_view kPickle =
      "a pickle checkpoint; load it with torch and save it with safetensors";
  constexpr std::array<std::pair<std::string_view, std::string_view>, 9> kKinds = {{
      {"version https://git-lfs", "a Git LFS pointer; run `git lfs pull` to get the weights"},
      {"PK\x03\x04",
       "a zip archive, such as a pickle checkpoint from torch.save; save the weights with "
       "safetensors"},
      {"\x80\x02", kPickle},
      {"\x80\x04", kPickle},
      {"GGUF", "a GGUF file; name that file itself, and not its folder"},
      {"\x89HDF", "an HDF5 file; save the weights with safetensors"},
      {"\x93NUMPY", "a NumPy file; save the weights with safetensors"},
      {"WPULSE", "a weightpulse patch; `weightpulse apply` turns it into a checkpoint"},
      {"<", "an HTML or XML page, perhaps an error from a download; fetch the file again"},
  }};
  for (const auto& [signature, kind] : kKinds) {
    if (trim(start).starts_with(signature))
      throw UnsupportedFormat(concat(label, " is not a ", format, " file but ", kind));
  }
}

}  // namespace weightpulse
