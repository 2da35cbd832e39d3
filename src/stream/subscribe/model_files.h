#pragma once

#include <set>

#include "checkpoint/files.h"
#include "stream/format/context.h"

// Changing the files of a model in a folder that somebody else may have filled.
namespace weightpulse {

/// Removes what killed writers left in a subfolder. Throws InvalidArgument if the subfolder is a
/// symbolic link, since writing through it would change another model.
void tidy_subfolder(const fs::path& folder, const std::string& subfolder);

/// The files that hold the weights named `weights_names`, and their indexes. Every file name in
/// this header is a path within `folder`.
std::vector<std::string> weight_files_of(const fs::path& folder,
                                         const std::vector<std::string>& weights_names);
/// The files of `weight_files_of`, and any others beside them that a loader might take instead.
std::vector<std::string> loadable_files_of(const fs::path& folder,
                                           const std::vector<std::string>& weights_names);
/// Whether the weights under any of `weights_names` have no tensor name in common with `tensors`.
bool holds_unrelated_model(const fs::path& folder, const std::vector<std::string>& weights_names,
                           const std::set<std::string>& tensors);

/// Files that no sync wrote, and that a sync must neither destroy nor leave for a loader to find.
struct SetAside {
  std::vector<std::string> copied;
  std::vector<std::string> moved;  ///< Moved in this order.
  bool empty() const { return copied.empty() && moved.empty(); }
};

/// Throws Conflict if a file with one of `names` was set aside before. Something that keeps
/// creating the file, such as a hook, would otherwise fill the disk with a copy for each version.
void refuse_returning_files(const fs::path& folder, const std::vector<std::string>& names);

/// Copies or moves `files` to a new subfolder, and warns. Does nothing if there are none.
void set_aside(const StreamContext& context, const fs::path& folder, const SetAside& files);

struct Replacement {
  /// Called once all new files are on the disk, just before the first change to the folder.
  std::function<void()> begin;
  /// Empty if the folder already has the weights files of `plan`.
  std::vector<PendingFile>& weights;
  std::function<void()> write_in_place;  ///< If set, changes the existing weights files.
  const FilePlan& plan;
  const SideFiles& side_files;
  // The files that an earlier sync wrote, which this sync may remove.
  std::vector<std::string> old_weights_names;
  std::vector<std::string> old_side_files;
};

/// However the call ends, the folder holds the old model or the new model, or lacks a file that
/// loaders need.
void replace_model(const fs::path& folder, const Replacement& replacement);

}  // namespace weightpulse
