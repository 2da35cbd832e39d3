#pragma once

#include <weightpulse/digest.h>
#include <weightpulse/store.h>

#include <map>

namespace weightpulse {

#pragma GCC visibility push(default)

/// One committed state of a stream.
struct Version {
  uint64_t sequence = 0;  ///< From 1, never falling.
  Digest digest;
  int64_t step = 0;           ///< Only the trainer's label: it may repeat or go backwards.
  double time = 0;            ///< Commit time: seconds since 1970, by the publisher's clock.
  std::string metadata = {};  ///< The JSON that the version was published with, if any.
  /// From 0. Rises whenever a trainer resumes from an earlier step, and so abandons later ones.
  uint64_t epoch = 0;

  /// The comparison leaves the metadata and the epoch out.
  bool operator==(const Version&) const;
};

/// Names one version of a stream by at most one field, as in `{.tag = "best"}`. With no field set,
/// the selector names the newest version.
struct VersionSelector {
  std::optional<std::string> tag = {};
  std::optional<int64_t> step = {};  ///< The newest retained version with this label.
  std::optional<uint64_t> sequence = {};

  bool is_newest() const { return !tag && !step && !sequence; }
  /// Throws InvalidArgument if several fields are set, or the sequence number is 0.
  void check() const;
};

/// Options that apply to every operation on a stream.
struct StreamOptions {
  /// An Ed25519 private key from `keygen`, with which to sign what is written.
  std::filesystem::path sign_key = {};
  /// Files of public keys. If any are given, or `sign_key` is, only records signed by one of these
  /// keys are read.
  std::vector<std::filesystem::path> trust = {};
  /// A secret from `keygen`. If set, writes are encrypted, and unencrypted data is refused.
  std::filesystem::path secret = {};
  /// If set, a stream with any other id is refused, even one signed by the same key.
  std::string stream_id = {};
  /// Called with a message for each fault that was worked around, from any thread.
  std::function<void(const std::string&)> warn = {};
  Execution execution = {};
  /// A checkpoint that the workers have, or a version of another stream as URL@STEP or URL@TAG. A
  /// new stream begins with a patch from it, and stores no anchor until one is due. Whoever lacks
  /// those weights meanwhile needs this option too.
  std::string start_from = {};
};

/// Writes PREFIX.key, PREFIX.pub and PREFIX.secret. Throws InvalidArgument if any exists.
void keygen(const std::filesystem::path& prefix);

/// A stored patch or anchor, and the versions that it joins.
struct Link {
  uint64_t start = 0;  ///< A sequence number, or 0 for an anchor.
  uint64_t end = 0;
  uint64_t bytes = 0;
};

struct StreamInfo {
  std::string id;
  std::vector<TensorInfo> tensors;  ///< Of the newest version, in order of name.
  std::vector<Version> versions;    ///< The retained ones, oldest first.
  std::vector<Link> links;
  uint64_t dense_bytes = 0;
  uint64_t join_bytes = 0;  ///< What a worker that holds nothing downloads.
  bool is_signed = false;   ///< With a valid signature, by a trusted key if any were given.
  bool is_encrypted = false;
  std::map<std::string, Version> tags = {};
  /// The publisher's `start_from`, for as long as version 1 is retained. Its patch is not a Link.
  std::string start_from = {};
};

/// Throws NotFound if nothing has been published.
StreamInfo inspect(const std::shared_ptr<Store>& store, const StreamOptions& options = {});

/// As `inspect`, but also checks every retained object and rebuilds the newest version. Throws at
/// the first fault.
StreamInfo verify(const std::shared_ptr<Store>& store, const StreamOptions& options = {});

struct MergeOptions {
  /// For each span, every run of that many versions, counted from the first, gets one merged patch.
  std::vector<uint64_t> spans = {8, 64};
  /// Writes an anchor even if a new worker can still join cheaply.
  bool anchor = false;
  StreamOptions stream = {};
};

/// Adds merged patches and, when joining has become costly for a new worker, an anchor. Returns the
/// added links. Run `merge` near the store: the publisher then sends no anchors. Needs temporary
/// disk space for about three copies of the weights, and is safe beside a publisher and other
/// merges.
std::vector<Link> merge(const std::shared_ptr<Store>& store, const MergeOptions& options = {});

/// Merges again after each new version until interrupted, despite transient errors.
[[noreturn]] void merge_forever(const std::shared_ptr<Store>& store, const MergeOptions& options,
                                const std::function<void(const Link&)>& added);

/// A stream remembers its last publisher's retention; an empty field takes the remembered value.
/// A new stream starts with 100 versions, 2 anchors and 600 s.
struct Retention {
  /// At least the newest `versions` stay, and everything from the `anchors`-th newest anchor on.
  std::optional<uint64_t> versions = {};
  std::optional<uint64_t> anchors = {};
  /// A version is withdrawn at once, and deleted by a prune that comes at least this much later.
  std::optional<Seconds> grace = {};
};

struct Pruned {
  uint64_t oldest = 1;               ///< The first version that is still offered.
  std::vector<std::string> removed;  ///< The keys that were deleted.
};

/// Deletes the versions that `retention` does not keep, and the leftovers of `tag` calls that
/// raced, failed or were killed. Safe beside a publisher, subscribers, merges and tags, and safe to
/// kill.
Pruned prune(const std::shared_ptr<Store>& store, const Retention& retention = {},
             const StreamOptions& options = {}, bool dry_run = false);

#pragma GCC visibility pop

}  // namespace weightpulse
