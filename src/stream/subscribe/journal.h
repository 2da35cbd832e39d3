#pragma once

#include "checkpoint/files.h"
#include "patch/encode.h"

/// Changes weights files where they lie. The changes first go into a *journal*: an absolute
/// patch, which gives its target from any mixture of the old bytes and the new.
namespace weightpulse {

/// Whether each tensor lies in one place, in a file that has no other name.
bool can_write_in_place(const CheckpointFiles& files);

/// Proves `patches` against `base`, and codes what they change as one absolute patch. Fills any
/// `edits` too. Throws BaseMismatch or CorruptData.
PendingFile write_changes(const Source& base, const std::vector<Patch>& patches,
                          const fs::path& path, const Execution& execution, Edits* edits = nullptr);

/// Writes the changes of the journal at `path` to `files`, and removes the journal once they are
/// durable. Meanwhile the files are marked, so that nothing loads them. Nothing interrupts it.
/// Throws FilesChanged unless each path still leads to the file that was opened, and no other does.
void write_in_place(const CheckpointFiles& files, const fs::path& path, const Execution& execution);

/// The target of the journal at `path`, if `files` are on their way there from its base.
std::optional<Digest> unfinished_target(const CheckpointFiles& files, const fs::path& path,
                                        const Execution& execution);

/// Durably gives `files` the mark of a write in place, or takes it off.
void mark_unfinished(const CheckpointFiles& files, bool is_unfinished);

/// Throws FilesChanged if any of `files` has been replaced or resized since it was opened.
void check_not_replaced(const CheckpointFiles& files);

}  // namespace weightpulse
