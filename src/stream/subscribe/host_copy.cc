#include "stream/subscribe/host_copy.h"

#include "base/mapped_file.h"
#include "base/text.h"
#include "stream/read/rebuilt.h"
#include "stream/subscribe/journal.h"
#include "tensor/memory_source.h"

namespace weightpulse {
namespace {

constexpr std::string_view kChangesName = ".weightpulse.patch";

/// The files of a host copy, mapped for writing and locked so that nobody else has a lease on them.
class MappedCopy {
 public:
  /// Null if the files cannot be written in place, and must be replaced instead.
  static std::unique_ptr<MappedCopy> open(const CheckpointFiles& files) {
    if (!files.omitted().empty() || !can_write_in_place(files)) return nullptr;
    auto copy = std::make_unique<MappedCopy>();
    MutableWeights weights;
    for (const auto& [name, subfolder, header] : files.plan().files) {
      const fs::path path = files.path() / name;
      if (!copy->locks_.emplace_back(PathLock::try_take(path))) return nullptr;
      const MutableByteView bytes = copy->files_.emplace_back(path).bytes();
      if (bytes.size() != header.file_size()) return nullptr;
      for (size_t t = 0; t < header.tensors.size(); ++t) {
        TensorInfo tensor = header.tensors[t];
        tensor.name.insert(0, subfolder);
        weights.push_back({tensor, bytes.subspan(header.places[t].offset, tensor.bytes())});
      }
    }
    copy->target_ = std::make_unique<MemoryTarget>(weights);
    return copy;
  }

  /// Reads the copy once, to prove the patches and to write their changes to `path`.
  void prepare(const std::vector<Patch>& patches, const fs::path& path,
               const Execution& execution) {
    write_changes(*target_, patches, path, execution, &edits_).replace();
  }

  /// If the write is cut short, `files` stay marked unfinished until the next fetch repairs them.
  void commit(const CheckpointFiles& files) const {
    mark(as_bytes(kUnfinishedMark));
    for (size_t i = 0; i < edits_.cells.size(); ++i)
      edits_.edits[i].write_to(target_->address(edits_.cells[i]));
    mark(Bytes(kUnfinishedMark.size()));
    check_not_replaced(files);
  }

 private:
  void mark(ByteView mark) const {
    for (const MappedFile& file : files_)
      std::ranges::copy(mark, &file.bytes()[kUnfinishedMarkOffset]);
  }

  std::vector<std::unique_ptr<PathLock>> locks_;
  std::vector<MappedFile> files_;
  std::unique_ptr<MemoryTarget> target_;
  Edits edits_;
};

/// Whether the changes are few enough to be kept in memory.
bool is_sparse(const std::vector<Patch>& patches) {
  uint64_t changed = 0;
  for (const Patch& patch : patches) changed += patch.changed();
  return patches.front().base() && changed <= patches.front().elements() / 8;
}

class HostCopyHolder final : public FolderHolder {
 public:
  HostCopyHolder(SyncedFolder& folder, EngineLoad& load, HeldManifest held, fs::path seed)
      : FolderHolder(folder), load_(load), held_(std::move(held)), seed_(std::move(seed)) {}

  void attach(const Record& wanted, const std::optional<Version>& committed) override {
    load_.start(folder_.context(), wanted, held_(committed));
    FolderHolder::attach(wanted, committed);
    left_for_us_ = old_ && note_.version == wanted.version ? fitting_changes() : std::nullopt;
    if (old_ || seed_.empty()) return;
    auto seed = std::make_unique<CheckpointFiles>(seed_);
    if (!is_schema_of(wanted, seed->schema())) return;
    old_ = std::move(seed);
    is_foreign_ = true;
  }

  /// Skips hashing if another rank left the changes, since that rank has just proved the copy.
  std::optional<Digest> measure() override {
    return left_for_us_ ? wanted_.version.digest : FolderHolder::measure();
  }

  void stage(const std::vector<Patch>& patches) override {
    const fs::path changes = folder_.path() / kChangesName;
    if (is_sparse(patches) && !needs_rewriting()) {
      if (const std::shared_ptr<MappedCopy> copy = MappedCopy::open(*old_)) {
        copy->prepare(patches, changes, load_.execution);
        write_in_place_ = [this, copy] { copy->commit(*old_); };
        return;
      }
    }
    FolderHolder::stage(patches);
    if (!patches.front().base()) return;
    write_patch_file(old_.get(), PatchedSource(old_.get(), patches), Codec::kAbsolute, changes,
                     load_.execution);
  }

  void finish(const Synced& synced, uint64_t highest) override {
    if (!left_for_us_) FolderHolder::finish(synced, highest);
    load_.verified = Verified::kDigest;
    std::unique_ptr<CheckpointFiles> files = open_weights();
    if (!files) throw IoError(concat("cannot read the host copy ", folder_.path()));
    if (const fs::path first = folder_.path() / files->plan().files.front().name;
        is_sole_name(first))
      load_.lease = PathLock::share(first);
    load_.weights = std::move(files);
    if (const std::optional<Patch> changes = left_for_us_ ? left_for_us_ : fitting_changes()) {
      load_.take_patches({*changes});
    } else {
      load_.target.schema = load_.weights->schema();
      load_.target.crcs = scan_crcs(*load_.weights, load_.execution);
      check_rebuilt(digest_of(load_.target.schema, load_.target.crcs), wanted_.version);
    }
    check_same_schema(load_.target.schema, "the stream", load_.weights->schema(), "the host copy");
    load_.select();
  }

 private:
  /// The folder's patch, if it is intact and leads from the engine's version to the wanted one.
  std::optional<Patch> fitting_changes() const {
    if (!load_.held) return std::nullopt;
    try {
      Patch patch = Patch::open(folder_.path() / kChangesName);
      if (patch.codec() != Codec::kAbsolute || patch.base() != load_.held->version.digest ||
          patch.target() != wanted_.version.digest)
        return std::nullopt;
      patch.verify();
      return patch;
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      return std::nullopt;
    }
  }

  EngineLoad& load_;
  HeldManifest held_;
  fs::path seed_;
  std::optional<Patch> left_for_us_;
};

}  // namespace

std::unique_ptr<Holder> host_copy_holder(SyncedFolder& folder, EngineLoad& load, HeldManifest held,
                                         fs::path seed) {
  return std::make_unique<HostCopyHolder>(folder, load, std::move(held), std::move(seed));
}

}  // namespace weightpulse
