#pragma once

#include <weightpulse/internal/access.h>

#include "stream/format/attachments.h"
#include "stream/format/draft.h"

namespace weightpulse {

/// Gives each record its attachments, and stores any that are new or lost.
class Attacher {
 public:
  /// `files` is as in PublisherOptions.
  Attacher(const StreamContext& context, const fs::path& files);

  /// Declares that the steps come from a checkpoint with these `headers`. Any side files from
  /// PublisherOptions::files replace the side files in `folder`.
  void set_checkpoint(std::optional<FolderFiles> folder, std::optional<Bytes> headers);
  /// Makes the next `attach_to` read the attachments back, and so notice damage.
  void doubt() { is_thorough_ = true; }

  /// `model` may be null.
  void attach_to(Record& record, const Draft& draft, const std::optional<Record>& head,
                 const std::shared_ptr<const ModelDescription>& model);

 private:
  std::optional<FolderFiles> read_from(const Record& head) const;
  FolderFiles compose(const Schema& schema, const ModelDescription& model) const;

  const StreamContext& context_;
  /// The publisher's side files, or else a copy of the stream's, so that they can be stored again.
  std::optional<FolderFiles> folder_;
  /// Weights files in the subfolders of PublisherOptions::files.
  std::vector<std::string> weights_beside_files_;
  bool has_weights_names_ = false;
  bool is_checkpoint_ = false;
  std::optional<Bytes> headers_;
  bool is_thorough_ = true;

  // The encoded `files` attachment, and the model and tensors that it was made for.
  std::optional<Bytes> files_;
  bool has_views_ = false;
  std::shared_ptr<const ModelDescription> model_;
  std::string tensors_;
};

}  // namespace weightpulse
