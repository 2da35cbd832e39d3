#pragma once

#include <set>

#include "checkpoint/files.h"
#include "stream/format/context.h"

// Changing the files of a model in a folder that somebody else may have filled.
namespace weightpulse {

/// Clears away what killed writers left in a subfolder. Throws InvalidArgument if it is a link,
/// since writing through that would change another model.
void tidy_subfolder(const fs::path& folder, const std::string& subfolder);

/// The files that hold the weights under these names, and their indexes. Like every name below,
/// each is a path within `folder`.
std::vector<std::string> weight_files_of(const fs::path& folder,
                                         const std::vector<std::string>& weights_names);
/// Those files, and any others beside them that a loader might take instead.
std::vector<std::string> loadable_files_of(const fs::path& folder,
                                           const std::vector<std::string>& weights_names);
/// Whether the weights under one of these names share no tensor's name with `tensors`.
bool holds_unrelated_model(const fs::path& folder, const std::vector<std::string>& weights_names,
                           const std::set<std::string>& tensors);

/// Files that a sync did not write, and that it may neither destroy nor leave for a loader.
struct SetAside {
  std::vector<std::string> copied;
  std::vector<std::string> moved;  ///< In order.
  bool empty() const { return copied.empty() && moved.empty(); }
};

/// Throws Conflict if a file with one of these names was set aside before. Something that keeps
/// making it, such as a hook, would otherwise fill the disk with a copy for each version.
void refuse_returning_files(const fs::path& folder, const std::vector<std::string>& names);

/// Keeps any such files in a new subfolder, and warns.
void set_aside(const StreamContext& context, const fs::path& folder, const SetAside& files);

struct Replacement {
  /// Called once all new files are on the disk, just before the first change to the folder.
  std::function<void()> begin;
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

}  // namespace weightpulse
