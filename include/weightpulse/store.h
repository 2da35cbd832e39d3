#pragma once

#include <weightpulse/bytes.h>
#include <weightpulse/execution.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace weightpulse {

#pragma GCC visibility push(default)

struct ReadOptions {
  uint64_t offset = 0;
  uint64_t length = UINT64_MAX;  ///< At most this many bytes; fewer at the end of the object.
  /// The object never changes, so a cache may answer and a broken transfer may resume.
  bool immutable = false;
};

/// Keys and bytes; it knows nothing of streams. Keys are relative paths of letters, digits and
/// "-_.". Any number of threads may call at once. Readers see an object whole or not at all.
/// Calls retry transient errors themselves, and then throw StoreError or IoError.
class Store {
 public:
  virtual ~Store() = default;

  /// Empty if there is no such key.
  virtual std::optional<Bytes> get(const std::string& key, const ReadOptions& options) = 0;
  virtual void put(const std::string& key, const Blob& bytes) = 0;
  /// Returns false, and changes nothing, if the key exists. Of racing calls, exactly one wins.
  virtual bool create(const std::string& key, const Blob& bytes) = 0;
  /// A missing key is no error.
  virtual void remove(const std::string& key) = 0;
  /// The keys directly under `folder`, sorted. Each key starts with `folder`.
  virtual std::vector<std::string> list(const std::string& folder) = 0;

  /// Returns the first `limit` bytes of the object, as soon as those bytes differ from `known` or
  /// when `timeout` has passed. The default implementation polls.
  virtual std::optional<Bytes> watch(const std::string& key, uint64_t limit,
                                     const std::optional<Bytes>& known, Seconds timeout);

  /// The store's name, for messages. Never contains a secret.
  virtual std::string name() const = 0;
  /// Whether calls are about as quick as a local disk.
  virtual bool is_local() const { return false; }
};

struct Credentials {
  std::string access_key;
  std::string secret_key;
  std::string session_token = {};
};

struct StoreOptions {
  /// How long one call may go, retries included, without moving another 32 KiB.
  Seconds timeout{120};
  /// HTTP: the bearer token. By default, the variable WEIGHTPULSE_TOKEN.
  std::string token = {};
  /// Certificates to trust in place of the system's. By default, AWS_CA_BUNDLE or SSL_CERT_FILE.
  std::filesystem::path ca_file = {};
  /// S3: asked before each request, in place of the AWS variables and profiles.
  std::function<Credentials()> credentials = {};
  /// Leaves out WEIGHTPULSE_TOKEN and the AWS credentials, for a URL that somebody else chose.
  bool is_anonymous = false;
};

/// Takes a plain path, `file://`, `s3://bucket/prefix`, `http(s)://` (read-only), or
/// `memory://name`, which lasts as long as the process. Does no I/O until the store is used.
std::shared_ptr<Store> open_store(std::string_view url, const StoreOptions& options = {});

/// A new, empty store in memory.
std::shared_ptr<Store> memory_store();

struct Check {
  std::string name;
  bool passed = false;
  std::string detail;
};

/// Tries the operations that a publisher needs, or with `read_only` those that a subscriber needs.
/// The publisher's checks include racing create-only writes, which some servers accept and then
/// ignore. Removes every object that it writes.
std::vector<Check> doctor(Store& store, bool read_only = false);

#pragma GCC visibility pop

}  // namespace weightpulse
