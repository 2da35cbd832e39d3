#pragma once

#include <weightpulse/internal/access.h>

#include "stream/format/attachments.h"
#include "stream/format/draft.h"

namespace weightpulse {

/// Gives each record its attachments, and stores any that are new or lost.
class Attacher {
 public:
  Attacher(const StreamContext& context, const PublisherOptions& options);

  /// Declares that the steps come from a checkpoint with these `headers`. Any side files from
  /// PublisherOptions::files replace the side files in `folder`. `is_converted` means that the
  /// checkpoint's tensors are rounded or quantised on their way.
  void set_checkpoint(std::optional<FolderFiles> folder, std::optional<Bytes> headers,
                      bool is_converted);
  /// Makes the next `attach_to` read the attachments back, and so notice damage.
  void doubt() { is_thorough_ = true; }

  /// Works out the files that go with these tensors. Throws if they would describe another model,
  /// so a writer calls this before it uploads new tensors. `model` may be null.
  void prepare(const Schema& schema, const std::optional<Record>& head,
               const std::shared_ptr<const ModelDescription>& model);
  void attach_to(Record& record, const Draft& draft, const std::optional<Record>& head,
                 const std::shared_ptr<const ModelDescription>& model);

 private:
  /// What the encoded files were made for.
  struct Prepared {
    std::shared_ptr<const ModelDescription> model;
    Bytes tensors;
    std::optional<Bytes> files = {};
    bool has_views = false;
  };

  /// Empty if the files are lost, and `has_config` says that the step can do without them.
  std::optional<FolderFiles> read_from(const Record& head, bool has_config) const;
  FolderFiles compose(const Schema& schema, const ModelDescription& model);
  /// Sets `untrained_` from the checkpoint in `release_`, and returns its tensors.
  Schema find_untrained(const Schema& schema, const SideFiles& files);
  void attach_untrained_to(Record& record, const std::optional<Record>& head) const;

  const StreamContext& context_;
  const std::optional<Recipe> recipe_;
  const fs::path release_;  ///< The folder of PublisherOptions::files, or of the recipe.
  /// The publisher's side files, or else a copy of the stream's, so that they can be stored again.
  std::optional<FolderFiles> folder_;
  /// Weights files in the subfolders of `release_`.
  std::vector<std::string> weights_beside_files_;
  bool has_weights_names_ = false;
  bool is_checkpoint_ = false;
  bool keeps_dtype_ = false;  ///< The config is a checkpoint's own, and its tensors are unchanged.
  std::optional<Bytes> headers_;
  bool is_thorough_ = true;
  bool has_read_files_ = false;  ///< The head's files have just been downloaded.
  std::optional<Prepared> prepared_;
  std::optional<Draft> untrained_;
  Schema untrained_tensors_;
};

}  // namespace weightpulse
