#pragma once

#include <weightpulse/digest.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <span>

namespace weightpulse {

class Container;

#pragma GCC visibility push(default)

enum class Codec : uint8_t {
  kRelative,  ///< Predicts the changes from the old weights. The smallest.
  kAbsolute,  ///< Positions and new bits, which decode without the old weights.
};

std::string_view to_string(Codec codec);
Codec parse_codec(std::string_view name);

/// Takes weights from a base digest to a target digest; an anchor is a patch with no base.
/// Immutable, cheap to copy, and safe to share between threads.
class Patch {
 public:
  /// Checks every byte. Throws CorruptData or UnsupportedFormat.
  static Patch from_bytes(Bytes bytes);
  /// Checks the index now and each segment as it is read, so the file may exceed memory.
  static Patch open(const std::filesystem::path& path);
  /// Whether `path` is a file that starts like a patch.
  static bool is_patch_file(const std::filesystem::path& path);

  Codec codec() const;
  std::optional<Digest> base() const;
  Digest target() const;
  /// Every tensor of the weights, changed or not, in order of name.
  const std::vector<TensorInfo>& tensors() const;
  /// The bytes that this patch spends on `tensors()[index]`.
  uint64_t tensor_bytes(size_t index) const;
  /// The number of elements whose bits differ between base and target, and the number of all
  /// elements. Tied tensors count once.
  uint64_t changed() const;
  uint64_t elements() const;
  /// The uncompressed size of the weights, with tied tensors counted once.
  uint64_t dense_bytes() const;
  /// The encoded patch.
  const Blob& blob() const;

  /// Reads and checks every segment; an anchor is also decoded and proved against its digest.
  void verify(const Execution& execution = {}) const;

  /// For the library's own use.
  explicit Patch(std::shared_ptr<const Container> container) : container_(std::move(container)) {}
  const Container& container() const { return *container_; }

 private:
  std::shared_ptr<const Container> container_;
};

struct DiffOptions {
  Codec codec = Codec::kRelative;
  Cast cast = {};  ///< Applied to the new weights, in the same pass as the comparison.
  Execution execution = {};
};

/// The patch from `before` to `after`. Its bytes do not depend on the thread count or the CPU.
/// Throws SchemaMismatch unless both have the same names, dtypes and shapes.
Patch diff(const Weights& before, const Weights& after, const DiffOptions& options = {});

/// All of `weights`, compressed.
Patch anchor(const Weights& weights, const DiffOptions& options = {});

/// New values for one tensor, in a form that does not depend on the old values.
struct TensorChanges {
  TensorInfo info;
  /// `values` is all of the tensor, and there are no positions.
  bool is_whole = false;
  /// Rising indices into the flattened tensor. Where elements are narrower than a byte, positions
  /// count bytes. A listed position may get the value that it already had.
  std::vector<int64_t> positions = {};
  Bytes values = {};
};

/// Decoded and verified changes that have not been written yet.
class [[nodiscard]] Update {
 public:
  /// Writes the changes. Nothing else may use the weights meanwhile, and the weights must not have
  /// changed since `prepare`. Repeating a commit is harmless. A commit can fail only if a device
  /// fails or a patch's file becomes unreadable; the weights are then a mix of old and new until a
  /// commit succeeds.
  void commit() const;

  Digest target() const;
  /// The names of the tensors that `commit` writes to.
  std::vector<std::string> changed_tensors() const;
  /// What `commit` writes to one tensor, or the whole tensor if that is smaller. Throws NotFound.
  TensorChanges changes(std::string_view name) const;

  /// For the library's own use.
  struct State;
  explicit Update(std::shared_ptr<const State> state) : state_(std::move(state)) {}
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

/// Decodes consecutive `patches` against `weights` in one pass, and proves the last one's target
/// digest from the real bytes. Writes nothing, so other threads may keep reading. The memory of
/// `weights` must outlive the result. `weights` may have extra names that are tied to a tensor of
/// the patch. Throws BaseMismatch, SchemaMismatch or CorruptData.
Update prepare(std::span<const Patch> patches, const MutableWeights& weights,
               const Execution& execution = {});
Update prepare(const Patch& patch, const MutableWeights& weights, const Execution& execution = {});

/// `prepare`, then `commit`.
void apply(const Patch& patch, const MutableWeights& weights, const Execution& execution = {});

#pragma GCC visibility pop

}  // namespace weightpulse
