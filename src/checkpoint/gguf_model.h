#pragma once

#include "checkpoint/files.h"

/// The files of one GGUF model.
namespace weightpulse {

/// The most files that one model can have.
inline constexpr uint64_t kMaxSplit = 65'535;

/// Whether a path has GGUF's ending.
bool has_gguf_name(const fs::path& path);
/// Whether an open file is meant to be GGUF, going by its first bytes and then by its name.
bool is_meant_as_gguf(const File& file);

/// The names of a model's `count` files, as llama.cpp derives them from the first file's name.
/// Throws InvalidArgument if `first` lacks the ending that llama.cpp needs for a split model.
std::vector<std::string> gguf_file_names(const fs::path& first, size_t count);
/// As above, with the count taken from an ending such as "-00001-of-00003.gguf", or else 1.
std::vector<std::string> gguf_file_names(const fs::path& first);

/// Plans the GGUF files that `source` stands for, with names derived from `first`. The plan comes
/// from the header tensors, which the caller has yet to prove. Throws CorruptData.
FilePlan plan_gguf(const Source& source, const fs::path& first);

/// Renames finished files into place. For a split model, the first file is removed first and put
/// back last, so that nothing loads a mixture of old and new files.
void replace_gguf_files(std::vector<PendingFile>& files);

/// Throws InvalidArgument if `cast` would change the tensors of a GGUF model.
void refuse_gguf_cast(const Schema& schema, const Cast& cast);

}  // namespace weightpulse
