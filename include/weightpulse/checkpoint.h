#pragma once

#include <weightpulse/patch.h>

#include <filesystem>
#include <memory>

namespace weightpulse {

class CheckpointFiles;

#pragma GCC visibility push(default)

/// Weights on disk: a safetensors file, a Hugging Face folder with or without shards, or a GGUF
/// file. For a split GGUF model, input and output paths name the first file.
/// Tensors in a subfolder that the folder's manifest names are called "SUBFOLDER/NAME".
/// Files are read a piece at a time and never written, so they may exceed memory.
/// A read throws IoError if something has written to the file since it was opened.
/// Cheap to copy, and safe to share between threads.
class Checkpoint {
 public:
  /// Reads and checks the headers. Throws NotFound, CorruptData or UnsupportedFormat.
  /// Weights that a sync has left half-written count as CorruptData.
  static Checkpoint open(const std::filesystem::path& path);

  /// In order of name.
  const std::vector<TensorInfo>& tensors() const;
  /// The file's own name for the type of `tensors()[tensor]`, such as "Q4_K" for quantised blocks
  /// that the library treats as U8.
  std::string_view stored_type(size_t tensor) const;

  /// For the library's own use.
  const CheckpointFiles& files() const { return *files_; }

 private:
  std::shared_ptr<const CheckpointFiles> files_;
};

Digest digest(const Checkpoint& checkpoint, const Execution& execution = {}, const Cast& cast = {});

// Every output below appears whole or not at all, and may not be one of the inputs.

/// Writes the patch from `before` to `after` to the file `out`.
Patch diff(const Checkpoint& before, const Checkpoint& after, const std::filesystem::path& out,
           const DiffOptions& options = {});

/// Writes all of `checkpoint`, compressed, to the file `out`.
Patch anchor(const Checkpoint& checkpoint, const std::filesystem::path& out,
             const DiffOptions& options = {});

/// Writes the result of applying `patches` to `base`: a file if `base` is a file, and otherwise a
/// new folder with the same shards, subfolders, config and tokenizer files. Returns the digest,
/// proved from the written bytes.
Digest apply(const Checkpoint& base, std::span<const Patch> patches,
             const std::filesystem::path& out, const Execution& execution = {});

/// As above, for patches that start with an anchor and so need no base. Writes a safetensors file,
/// or the GGUF file that the anchor was made from.
Digest apply(std::span<const Patch> patches, const std::filesystem::path& out,
             const Execution& execution = {});

/// Does all that `apply` does except writing.
Digest verify(const Checkpoint& base, std::span<const Patch> patches,
              const Execution& execution = {});
Digest verify(std::span<const Patch> patches, const Execution& execution = {});

#pragma GCC visibility pop

}  // namespace weightpulse
