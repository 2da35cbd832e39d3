#pragma once

#include <weightpulse/patch.h>
#include <weightpulse/stream.h>

namespace weightpulse {

/// Far beyond any model, and small enough that sums of sizes cannot overflow.
inline constexpr uint64_t kMaxObjectBytes = uint64_t{1} << 45;

/// An immutable object. The key contains the object's hash, so a download can be checked.
struct ObjectRef {
  std::string key;
  uint64_t size = 0;  ///< As stored.
  Bytes salt = {};    ///< The salt of the object's cipher key. Empty if it is not encrypted.

  /// The object's key, and the key of its list of chunk hashes if it has one.
  std::vector<std::string> keys() const;
};

/// A patch or anchor, and the versions that it joins.
struct StoredLink {
  uint64_t from = 0;  ///< 0 for an anchor, and for the patch from a stream's start.
  uint64_t to = 0;
  std::optional<Digest> base = {};  ///< Empty for an anchor.
  Digest target = {};
  ObjectRef object = {};
  /// If there are parts, `object` is the splice that says how they join into the patch.
  std::vector<ObjectRef> parts = {};

  bool is_anchor() const { return !base; }
  /// Whether this is the patch to version 1 from the weights that the workers had before.
  bool is_from_start() const { return base && from == 0; }
  /// `object`, then the parts.
  std::vector<ObjectRef> objects() const;
  uint64_t bytes() const;
  Link summary() const { return {from, to, bytes()}; }
  /// The link's cost in a route: its bytes, plus roughly the bytes needed to find it.
  uint64_t cost() const { return bytes() + 2048; }
};

/// An object that versions share until its content changes.
struct Attachment {
  ObjectRef object;
  std::string content;  ///< The start of the SHA-256 of its plain bytes.
};

/// The value of `Retention::versions` that keeps every version.
inline constexpr uint64_t kKeepAll = UINT64_MAX;

/// A Retention with every field settled. The defaults apply to a record that names no retention.
struct RetentionPolicy {
  uint64_t versions = 100;
  uint64_t anchors = 2;
  Seconds grace{600};
};

/// The commit of one version.
struct Record {
  std::string stream;
  std::string writer;    ///< Tells a publisher's own commits from a rival's.
  std::string previous;  ///< The `hash` of the record before.
  Version version;
  StoredLink link;  ///< From the previous version or the start, or an anchor. Unset in a tag.
  /// The name of the start. Empty if the start is version 1 itself, whose anchor comes later.
  std::string start_from;
  Codec codec = Codec::kRelative;
  Attachment tensors;
  std::optional<Attachment> files;
  std::optional<Attachment> headers;  ///< The file headers, if a checkpoint was published.
  /// An anchor of the release's tensors that the trainer never loaded. They are no part of the
  /// version, and `content` is the start of their own digest.
  std::optional<Attachment> untrained;
  bool has_views = false;  ///< Whether `files` includes the model's views.
  uint64_t dense_bytes = 0;
  /// About how many bytes a new worker downloads to reach this version. The publisher uses the
  /// number to decide when an anchor is due.
  uint64_t join_bytes = 0;
  RetentionPolicy retention = {};  ///< The publisher's policy, which later writers follow.
  bool single_writer = false;      ///< The store may have no create-only writes.

  // These four fields are set if the record is a tag instead of a commit.
  std::string tag;
  uint64_t move = 0;              ///< Rises with each move of the tag. 0 in format 1.
  std::vector<StoredLink> route;  ///< An anchor and patches, which tags may share, to the version.
  std::vector<StoredLink> shortcuts;  ///< The patches of the tag's last moves, the newest last.

  // These two fields describe the stored record, and are not stored in it.
  std::string hash;
  bool is_signed = false;

  std::vector<ObjectRef> attachments() const;
  /// `link`, or the route and shortcuts of a tag.
  std::vector<StoredLink> links() const;
  /// The attachments' objects, and the links' objects.
  std::vector<ObjectRef> objects() const;
  bool has_late_anchor() const { return link.is_from_start() && start_from.empty(); }
  /// The oldest format that can hold the record.
  int format() const { return move != 0 || link.is_from_start() ? 2 : 1; }
};

/// All the tags of a stream. One table, so that what they share is never deleted under one of them.
struct TagTable {
  std::string stream;
  uint64_t generation = 0;
  std::map<std::string, Record> tags = {};  ///< Those of format 1 are not stored in the table.
  /// The numbers under which objects are being stored for tags, and when each was taken.
  std::map<uint64_t, double> reserved = {};
};

/// What has been added to a stream and taken from it, beside its commits.
struct Catalog {
  /// Versions before `oldest` stopped being offered at `time`.
  struct Withdrawal {
    uint64_t oldest;
    double time;
  };

  std::string stream;
  uint64_t generation = 0;
  std::vector<StoredLink> links = {};        ///< Anchors and merged patches.
  std::vector<Withdrawal> withdrawals = {};  ///< In rising order.
  /// Merged patches that end at or before this version were dropped to make room.
  uint64_t thinned = 0;

  uint64_t oldest() const { return withdrawals.empty() ? 1 : withdrawals.back().oldest; }
};

/// Throws InvalidArgument unless `metadata` is empty, or is JSON that a record may hold.
void check_metadata(std::string_view metadata);

std::string to_json(const Record& record);
std::string to_json(const Catalog& catalog);
std::string to_json(const TagTable& table);
/// The parsers throw CorruptData, naming `label`.
Record parse_record(std::string_view text, const std::string& label,
                    std::string_view kind = "version");
Catalog parse_catalog(std::string_view text, const std::string& label);
TagTable parse_tag_table(std::string_view text, const std::string& label);

}  // namespace weightpulse
