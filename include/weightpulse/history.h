#pragma once

#include <weightpulse/patch.h>
#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct TagOptions {
  VersionSelector version = {};
  /// Allows moving a tag that already names another version. Without `force`, that is a Conflict.
  bool force = false;
  StreamOptions stream = {};
};

/// Names a version, and keeps it for good: as an anchor, or as a patch from another tag's version.
/// A move also stores the patch from the version that the tag named, for the tag's followers. A
/// name has up to 64 letters, digits and "-_.", and starts with a letter. Throws NotFound if the
/// version is not retained. Tagging the same version again mends what is lost or damaged. After any
/// other failure, the tag may or may not have been written, so call again.
Version tag(const std::shared_ptr<Store>& store, const std::string& name,
            const TagOptions& options = {});

/// Deletes a tag, and what no other tag needs of it. Throws NotFound.
void untag(const std::shared_ptr<Store>& store, const std::string& name,
           const StreamOptions& options = {});

/// Writes the patch between two versions of a stream to `out`, whole or not at all.
Patch diff_versions(const std::shared_ptr<Store>& store, const VersionSelector& before,
                    const VersionSelector& after, const std::filesystem::path& out,
                    Codec codec = Codec::kRelative, const StreamOptions& options = {});

struct Copied {
  uint64_t sequence = 0;  ///< The target's newest version.
  uint64_t bytes = 0;     ///< What had to be copied.
};

/// Makes `target` a mirror of the stream in `source`, with its tags. Needs no keys, checks every
/// hash, and deletes what the source has pruned. The target stays a valid stream if the call is
/// killed. Throws Conflict if the target holds another stream, or anything that was added there.
Copied copy(const std::shared_ptr<Store>& source, const std::shared_ptr<Store>& target,
            const StreamOptions& options = {});

/// Copies again after each change until interrupted, despite transient errors.
[[noreturn]] void copy_forever(const std::shared_ptr<Store>& source,
                               const std::shared_ptr<Store>& target, const StreamOptions& options,
                               const std::function<void(const Copied&)>& copied);

#pragma GCC visibility pop

}  // namespace weightpulse
