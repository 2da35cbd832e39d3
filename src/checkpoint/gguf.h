#pragma once

#include "checkpoint/header.h"

/// A GGUF file as tensors. Two more stand for its header and its padding, so patches carry those
/// and the digest proves them. docs/format.md has the rules.
namespace weightpulse {

inline constexpr std::string_view kGgufMagic = "GGUF";
/// Takes its place while the file is written in place, so that nothing loads a mixture.
inline constexpr std::string_view kUnfinishedGgufMagic = "gguf";

/// The names of those two tensors, for the files of a model from 1.
std::string gguf_header_name(size_t file);
std::string gguf_padding_name(size_t file);
/// How many GGUF files these tensors make; 0 for any other weights.
size_t count_gguf_files(const Schema& schema);

struct GgufHeader {
  FileHeader file;
  uint64_t split_count = 1;
  uint64_t split_number = 1;
};

/// Reads the header of file `number` of a model. `label` names it. Throws CorruptData or
/// UnsupportedFormat.
GgufHeader read_gguf_header(const Blob& file, size_t number, const std::string& label);
/// The same from the tensor that stands for it. `padding` is the size of the other, if there is
/// one.
GgufHeader read_gguf_header_tensor(const Blob& tensor, size_t number,
                                   std::optional<uint64_t> padding);

}  // namespace weightpulse
