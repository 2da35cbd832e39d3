#pragma once

#include <weightpulse/error.h>

#include <map>

#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight_map.h"
#include "tensor/source.h"

namespace weightpulse {

/// Maps each tensor that the files leave out to the stored tensor that it is tied to.
using Omitted = std::map<std::string, std::string>;
/// The key under which a header's metadata lists the omitted tensors, as JSON.
inline constexpr const char* kOmittedKey = "weightpulse.ties";

/// How weights lie in files. Every name is a path within the folder.
struct FilePlan {
  struct WeightFile {
    std::string name;
    std::string subfolder;  ///< Empty, or ending in a slash. Prefixes each tensor's name.
    FileHeader header;
  };

  /// For the folder and each subfolder, the file that a loader looks for first.
  std::vector<std::string> weights_names;
  std::vector<WeightFile> files;
  SideFiles indexes;

  /// The names of the weight files, and then those of the indexes.
  std::vector<std::string> names() const;
  /// The merged metadata of one subfolder's files, without the entry `kOmittedKey`.
  Metadata metadata(const std::string& subfolder) const;
};

/// Something else has written, linked or replaced a model's files since they were opened.
class FilesChanged : public IoError {
 public:
  explicit FilesChanged(const fs::path& path);
};

/// The open safetensors or GGUF files of a checkpoint, as one Source.
class CheckpointFiles final : public Source {
 public:
  enum Accept : uint8_t {
    /// Half-written files are refused, and a read throws FilesChanged once its file was written.
    kIfFinished,
    /// For the sync that writes the files, and that proves all that it reads.
    kEvenIfUnfinished,
  };

  /// Opens a single file, the first file of a split GGUF model, or a folder with the subfolders
  /// that its manifest names.
  explicit CheckpointFiles(const fs::path& path, Accept accept = kIfFinished);
  /// Opens only the models in `weights_names`. If neither a named file nor its index exists, opens
  /// whatever a loader would take from the same subfolder.
  CheckpointFiles(const fs::path& folder, const std::vector<std::string>& weights_names,
                  Accept accept = kIfFinished);
  std::unique_ptr<Reader> reader() const override;
  void read(size_t tensor, uint64_t offset, MutableByteView out) const;
  /// Which of `plan().files` has a tensor, and where.
  std::pair<size_t, const FilePlace&> place_of(size_t tensor) const {
    const Held& held = held_[tensor];
    return {held.file, plan_.files[held.file].header.places[held.entry]};
  }

  const File& file(size_t number) const { return files_[number]; }
  /// The stamp of each file when it was opened.
  const std::vector<FileStamp>& stamps() const { return stamps_; }
  /// Under kIfFinished, throws FilesChanged if this file has been written since it was opened.
  void check_unwritten(size_t number) const;

  const fs::path& path() const { return path_; }
  bool is_folder() const { return is_folder_; }
  bool is_gguf() const { return is_gguf_; }
  /// Whether any file is marked as being written in place.
  bool is_unfinished() const;
  const FilePlan& plan() const { return plan_; }
  const Omitted& omitted() const { return omitted_; }
  const std::vector<std::string>& subfolders() const { return subfolders_; }
  bool has_subfolders() const { return fault_ || !subfolders_.empty(); }
  bool is_whole() const { return !fault_; }
  /// Throws whatever kept a subfolder from being read.
  void check_whole() const;
  /// The top folder's weights, without any subfolder's. Null if the top folder has no weights.
  std::unique_ptr<CheckpointFiles> top_only() const;

  /// Brings the schema as close to `wanted` as possible. Hides each extra tensor that `may_hide`
  /// allows, and ties each missing tensor that `may_tie` allows to a stored tensor of the same
  /// dtype and shape. Returns whether anything changed.
  bool fit(const Schema& wanted, const std::function<bool(const std::string&)>& may_hide,
           const std::function<bool(const std::string&, bool is_only_match)>& may_tie);
  /// Hides every tensor that is not in `wanted`.
  void show_only(const Schema& wanted);

 private:
  struct Held {
    TensorInfo tensor;
    size_t file;
    size_t entry;  ///< The tensor's index in that file's header.
  };

  const File& keep_open(File file);
  void add_file(const fs::path& path, const std::string& name, const std::string& subfolder);
  void add_single(const fs::path& path, const std::string& name, const std::string& subfolder);
  void hold_last_file();
  void add_gguf(File first);
  void follow_index(const std::string& name, const std::string& subfolder);
  void add_model(const std::string& subfolder);
  void check_finished() const;
  void add_noted_ties();
  /// Adds the tied tensors in `more` to `held_`, and rebuilds the schema and the ties.
  void settle(const Omitted& more);

  fs::path path_;
  Accept accept_;
  bool is_folder_;
  bool is_gguf_ = false;
  FilePlan plan_;
  std::vector<File> files_;
  std::vector<FileStamp> stamps_;
  std::vector<Held> held_;
  Omitted omitted_;
  std::vector<std::string> subfolders_;
  std::exception_ptr fault_;
};

/// Whether a loader would find weights at the top of `folder`. Throws if it could not tell which.
bool has_weights(const fs::path& folder);
/// The folder part of `name`: empty, or a path that ends in a slash.
std::string subfolder_of(const std::string& name);
/// The files with weights in `subfolder` that a loader might take, other than those `in_use`.
std::vector<std::string> list_other_weights(const fs::path& folder, const std::string& subfolder,
                                            const std::vector<std::string>& in_use);

}  // namespace weightpulse
