#pragma once

#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

// The commit log is one create-only record for each version. The head is a copy of the newest.

/// Parses and checks the bytes of the head.
Record open_head(const StreamContext& context, ByteView sealed);
/// The record that the head holds, which may lag. Throws NotFound if there is no head.
Record read_head(const StreamContext& context);
/// The record that was really committed last, found by looking past the head. Repairs the head.
std::optional<Record> find_newest(const StreamContext& context);
/// Throws NotFound, CorruptData or TrustError. Unless it is read `afresh`, a cache may answer with
/// a record that a rollback of the store has lost.
Record read_record(const StreamContext& context, const std::string& stream, uint64_t sequence,
                   bool afresh = false);
/// Throws NotFound if the store was rolled back or replaced after `head` was read from it.
void check_not_rolled_back(const StreamContext& context, const Record& head);

/// Makes `record` the commit of its version, or returns the record that got there first. Throws
/// StoreError if the outcome is unknown. Does not move the head.
Record commit_record(const StreamContext& context, const Record& record, Bytes& sealed);
/// Creates a key of the commit log or the catalog, and returns false if the key exists. With
/// `single_writer` it reads and then writes, which catches everything but a true race.
bool create_sealed(const StreamContext& context, const std::string& key, ByteView sealed,
                   bool single_writer);

/// Throws TrustError if the stream is signed and `context` has no signing key.
void check_can_write(const StreamContext& context, const Record& head);
[[noreturn]] void throw_empty(const StreamContext& context);
/// Both functions throw Conflict, for a publisher whose stream was wiped or taken by a rival.
[[noreturn]] void throw_wiped(const StreamContext& context);
[[noreturn]] void throw_beaten(const StreamContext& context, const Record& rival);

/// The stored bytes of a record or catalog.
std::optional<Bytes> get_sealed(const StreamContext& context, const std::string& key,
                                bool immutable = false);
/// The highest number among the keys of `folder`, or 0.
uint64_t highest_listed(const StreamContext& context, const char* folder);
/// Deletes the old generations in `folder`. Returns false if generation `own` is itself old: the
/// caller was so slow that the number had been freed, and nobody has seen the caller's change.
bool remove_old_generations(const StreamContext& context, const char* folder, uint64_t own);

}  // namespace weightpulse
