#pragma once

#include "checkpoint/files.h"
#include "stream/format/context.h"

// Changing the files of a model in a folder that somebody else may have filled.
namespace weightpulse {

/// Clears away what killed writers left in a subfolder. Throws InvalidArgument if it is a link,
/// since writing through that would change another model.
void tidy_subfolder(const fs::path& folder, const std::string& subfolder);

/// If the weights under these names share no tensor's name with `schema`, moves them and their side
/// files to a new subfolder, and warns.
void move_aside_unrelated(const StreamContext& context, const fs::path& folder,
                          const std::vector<std::string>& weights_names, const Schema& schema);

struct Replacement {
  std::vector<PendingFile>& weights;     ///< None if the folder already has those of `plan`.
  std::function<void()> write_in_place;  ///< If set, it changes the weights that are there.
  const FilePlan& plan;
  const SideFiles& side_files;
  // What an earlier sync wrote, and this one may remove.
  std::vector<std::string> old_weights_names;
  std::vector<std::string> old_side_files;
};

/// Wherever this stops, the folder is the old one, the new one, or lacks a file that loaders need.
void replace_model(const fs::path& folder, const Replacement& replacement);

/// Names the files that are not the stream's, and that a loader might prefer.
void warn_of_stale_files(const StreamContext& context, const fs::path& folder, const FilePlan& plan,
                         const SideFiles& side_files);

}  // namespace weightpulse
