#pragma once

#include "stream/subscribe/file_holder.h"

namespace weightpulse {

/// The layout of a Hugging Face folder.
class FolderHolder : public FileHolder {
 public:
  explicit FolderHolder(SyncedFolder& folder, FileWriting writing = {})
      : FileHolder(folder, folder.path(), std::move(writing)) {}

  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  void finish(const Synced& synced, uint64_t highest) override;

 protected:
  /// The weights come under the stream's names, as far as they fit.
  std::unique_ptr<CheckpointFiles> open_weights() override;
  void stage(const std::vector<Patch>& patches) override;
  /// Whether files that hold the right weights would still mislead a loader, or are not as asked.
  bool needs_rewriting();

  bool is_foreign_ = false;  ///< `old_` has other names than its files, or lies elsewhere.

 private:
  std::vector<fs::path> list_weights() override;
  /// `tied` are the ties that the trainer had.
  void write(const Source& source, const Prove& prove, const std::vector<uint64_t>& crcs,
             const Ties& tied, bool from_old);
  Omitted choose_omitted(const Schema& schema, const std::vector<uint64_t>& crcs, const Ties& tied,
                         bool from_old);
  /// Whether the files of `old_` have more to them than the tensors that it shows.
  bool hides_tensors();
  /// The files that `plan_` would destroy and the stream cannot give back, and those that a loader
  /// might prefer to the new ones.
  SetAside choose_set_aside(const Synced& synced);
  /// Adds the side files that a first sync would overwrite to `aside`. If that `keeps_model`, as
  /// the weights of an unknown model, it gets all of the model's side files.
  void add_own_side_files(SetAside& aside, bool keeps_model);

  FilePlan plan_;  ///< The files that the folder is about to have.
};

}  // namespace weightpulse
