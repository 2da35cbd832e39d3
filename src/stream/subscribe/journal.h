#pragma once

#include "checkpoint/files.h"
#include "patch/encode.h"

/// Changes weights files where they lie. The changes first go into a *journal*: an absolute
/// patch, which gives its target from any mixture of the old bytes and the new.
namespace weightpulse {

/// How a holder writes its files.
struct FileWriting {
  bool in_place = false;
  /// Called once a version is proved, before a byte of the model changes.
  std::function<void()> before = [] {};
};

/// Whether each tensor lies in one place, in a file that has no other name.
bool can_write_in_place(const CheckpointFiles& files);

/// Proves `patches` against `base`, and codes what they change as one absolute patch. Fills any
/// `edits` too. Throws BaseMismatch or CorruptData.
PendingFile write_changes(const Source& base, const std::vector<Patch>& patches,
                          const fs::path& path, const Execution& execution, Edits* edits = nullptr);

fs::path journal_path(const fs::path& folder);

/// Puts `journal` in its place, writes its changes to `files`, and removes it once they are
/// durable. Nothing interrupts it.
void write_in_place(const CheckpointFiles& files, PendingFile& journal, const Execution& execution);

/// Ends such a write, if one was cut short. A journal in `folder` that does not fit the files is
/// dropped.
void finish_writing(const CheckpointFiles& files, const fs::path& folder,
                    const FileWriting& writing, const Execution& execution);

/// Durably gives a GGUF model this magic.
void mark_gguf(const CheckpointFiles& files, std::string_view magic);

}  // namespace weightpulse
