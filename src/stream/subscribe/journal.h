#pragma once

#include "checkpoint/files.h"
#include "patch/encode.h"

/// Changes weights files in place. The changes first go into a *journal*: an absolute patch, which
/// gives its target from any mixture of the old bytes and the new.
namespace weightpulse {

/// Whether each tensor is stored only once, in a file with no symbolic or hard link.
bool can_write_in_place(const CheckpointFiles& files);

/// Proves `patches` against `base`, and codes their changes as one absolute patch. Also fills
/// `edits`, if given. Throws BaseMismatch or CorruptData.
PendingFile write_changes(const Source& base, const std::vector<Patch>& patches,
                          const fs::path& path, const Execution& execution, Edits* edits = nullptr);

/// Writes the changes of the journal at `path` to `files`, and removes the journal once they are
/// durable. Meanwhile the files are marked, so that nothing loads them. The call ignores
/// interrupts. Throws FilesChanged if any file has been replaced, or has gained another name.
void write_in_place(const CheckpointFiles& files, const fs::path& path, const Execution& execution);

/// The target digest of the journal at `path`, if that journal was being written to `files`.
std::optional<Digest> unfinished_target(const CheckpointFiles& files, const fs::path& path,
                                        const Execution& execution);

/// Durably marks `files` as being written in place, or removes the mark.
void mark_unfinished(const CheckpointFiles& files, bool is_unfinished);

/// Throws FilesChanged if any of `files` has been replaced or resized since it was opened.
void check_not_replaced(const CheckpointFiles& files);

}  // namespace weightpulse
