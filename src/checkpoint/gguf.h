#pragma once

#include "checkpoint/header.h"

/// A GGUF file as a list of tensors. Two extra tensors stand for the file's header and padding, so
/// patches carry both and the digest proves both. docs/format.md has the rules.
namespace weightpulse {

inline constexpr std::string_view kGgufMagic = "GGUF";
/// Replaces kGgufMagic while a file is written in place, so that nothing loads a half-written file.
inline constexpr std::string_view kUnfinishedGgufMagic = "gguf";

/// The names of the header tensor and the padding tensor. A model's files are numbered from 1.
std::string gguf_header_name(size_t file);
std::string gguf_padding_name(size_t file);
/// How many GGUF files these tensors make; 0 for any other weights.
size_t count_gguf_files(const Schema& schema);

struct GgufHeader {
  FileHeader file;
  uint64_t split_count = 1;
  uint64_t split_number = 1;
};

/// Reads the header of file `number` of a model. `label` names the file in errors. Throws
/// CorruptData or UnsupportedFormat.
GgufHeader read_gguf_header(const Blob& file, size_t number, const std::string& label);
/// As `read_gguf_header`, but from the tensor that stands for the header. `padding` is the size of
/// the padding tensor, if the file has one.
GgufHeader read_gguf_header_tensor(const Blob& tensor, size_t number,
                                   std::optional<uint64_t> padding);

}  // namespace weightpulse
