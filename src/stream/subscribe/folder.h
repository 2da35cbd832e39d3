#pragma once

#include "stream/subscribe/file_holder.h"
#include "stream/subscribe/untrained.h"

namespace weightpulse {

/// The layout of a Hugging Face folder.
class FolderHolder : public FileHolder {
 public:
  explicit FolderHolder(SyncedFolder& folder, FileWriting writing = {})
      : FileHolder(folder, folder.path(), std::move(writing)) {}

  void attach(const Record& wanted, const std::optional<Version>& committed) override;
  void finish(const Synced& synced, uint64_t highest) override;

 protected:
  /// Gives the tensors the stream's names, where the folder's own names can be matched to those.
  std::unique_ptr<CheckpointFiles> open_weights() override;
  void stage(const std::vector<Patch>& patches) override;
  /// Whether the files must be rewritten even with the right weights, because they would mislead a
  /// loader or lack the requested layout.
  bool needs_rewriting();

  bool is_foreign_ = false;  ///< `old_` renames its files' tensors, or lies in another folder.

 private:
  std::vector<fs::path> list_weights() override;
  /// `tied` are the ties that the trainer had.
  void write(const Source& source, const Prove& prove, const std::vector<uint64_t>& crcs,
             const Ties& tied, bool from_old);
  Omitted choose_omitted(const Schema& schema, const std::vector<uint64_t>& crcs, const Ties& tied,
                         bool from_old);
  /// All the tensors of the folder's files, under their own names.
  std::unique_ptr<CheckpointFiles> open_all() const;
  void find_untrained();
  /// Throws SchemaMismatch if the stream has no config, and the folder's own would misread it.
  void check_own_config(const SetAside& aside) const;
  /// Whether the files of `old_` hold tensors that the new files would lack.
  bool hides_tensors();
  /// Chooses the files that `plan_` would destroy and the stream cannot give back, and the files
  /// that a loader might prefer to the new weights.
  SetAside choose_set_aside(const Synced& synced);
  /// Adds to `aside` the side files that a first sync would overwrite. With `keeps_model`, `aside`
  /// holds the weights of an unknown model, and gets all of that model's side files.
  void add_own_side_files(SetAside& aside, bool keeps_model);

  std::optional<UntrainedTensors> untrained_;  ///< Set only for a model that is to be loaded.
  FilePlan plan_;                              ///< The files that the folder is about to have.
};

}  // namespace weightpulse
