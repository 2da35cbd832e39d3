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

/// Names a version, and stores an anchor of it that no prune deletes. A name has up to 64 letters,
/// digits and "-_.", and starts with a letter. Throws NotFound if the version is not retained.
/// Tagging the same version again mends a lost or damaged anchor. After any other failure, the tag
/// may or may not have been written, so call again; a prune deletes what is left over.
Version tag(const std::shared_ptr<Store>& store, const std::string& name,
            const TagOptions& options = {});

/// Deletes a tag and its anchor. Throws NotFound.
void untag(const std::shared_ptr<Store>& store, const std::string& name,
           const StreamOptions& options = {});

/// Writes the patch between two versions of a stream to `out`, whole or not at all.
Patch diff_versions(const std::shared_ptr<Store>& store, const VersionSelector& before,
                    const VersionSelector& after, const std::filesystem::path& out,
                    Codec codec = Codec::kRelative, const StreamOptions& options = {});

#pragma GCC visibility pop

}  // namespace weightpulse
