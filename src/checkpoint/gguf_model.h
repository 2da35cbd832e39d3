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

/// The names of `count` files, as llama.cpp derives them from that of the first. Throws
/// InvalidArgument if it could not.
std::vector<std::string> gguf_file_names(const fs::path& first, size_t count);
/// The same for as many files as the name of `first` itself counts.
std::vector<std::string> gguf_file_names(const fs::path& first);

/// How the GGUF files that `source` stands for lie beside `first`. It reads their headers, which
/// the caller has yet to prove. Throws CorruptData.
FilePlan plan_gguf(const Source& source, const fs::path& first);

/// Puts files that are complete in their places. Of several, the first is away meanwhile, so that
/// no mixture loads.
void replace_gguf_files(std::vector<PendingFile>& files);

/// Throws InvalidArgument if `cast` would change the tensors of a GGUF model.
void refuse_gguf_cast(const Schema& schema, const Cast& cast);

}  // namespace weightpulse
