#pragma once

#include <weightpulse/error.h>
#include <weightpulse/store.h>

namespace weightpulse {

/// A read got status 403. Some hosts give that status for a key that is merely missing.
struct Forbidden : StoreError {
  using StoreError::StoreError;
};

/// A relay lacks a key, and cannot reach its upstream. Another route may serve meanwhile.
struct Unavailable : NotFound {
  explicit Unavailable(const std::string& message, Seconds store_timeout = Seconds(0))
      : NotFound(message), timeout(store_timeout) {}
  Seconds timeout;  ///< How long it is worth asking again.
};
/// With a 404, this header means Unavailable.
inline constexpr const char* kUnavailableHeader = "weightpulse-upstream-away";

/// The only key that anyone with read access to a store can always read.
inline constexpr const char* kHeadKey = "head";

/// Whether a key is ever replaced, so that no cache may keep it. Top-level keys and tags are.
inline bool is_replaceable(std::string_view key) {
  return key.find('/') == std::string_view::npos || key.starts_with("tags/");
}

/// The only folder that workers write to. Over HTTP, listing it gives only kAllReportsKey, which
/// holds all the reports.
inline constexpr const char* kReportsFolder = "workers";
inline constexpr const char* kAllReportsKey = "workers/all";
inline bool is_report_key(std::string_view key) { return key.starts_with("workers/"); }

/// `weightpulse serve` answers this prefix and a folder's name with the folder's keys, one a line.
inline constexpr std::string_view kListPrefix = "list/";

/// Whether a write failed for lack of space. Disks, buckets and Python's stores share no error code
/// for a full store, so this goes by the words of the message.
bool is_full(const Error& error);

/// Implements Store::watch by reading the key every `period`.
std::optional<Bytes> poll_key(Store& store, const std::string& key, uint64_t limit,
                              const std::optional<Bytes>& known, Seconds timeout, Seconds period);

std::shared_ptr<Store> directory_store(const std::filesystem::path& folder);
std::shared_ptr<Store> http_store(std::string_view url, const StoreOptions& options);
std::shared_ptr<Store> s3_store(std::string_view location, const StoreOptions& options);

/// Throws InvalidArgument for a key that could leave the store or need escaping.
void check_key(std::string_view key);

/// The part of `object` that `options` asks for.
Bytes read_range(const Blob& object, const ReadOptions& options);

/// Whether the store refuses a second create of one key.
bool refuses_second_create(Store& store);

}  // namespace weightpulse
