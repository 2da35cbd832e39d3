#pragma once

#include <weightpulse/error.h>
#include <weightpulse/store.h>

namespace weightpulse {

/// A read got 403. Some hosts answer so for a key that is merely missing.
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
inline constexpr const char* kAwayHeader = "weightpulse-upstream-away";

/// The one key that whoever may read a store can always read.
inline constexpr const char* kHeadKey = "head";

/// Whether a key is ever replaced, so that no cache may keep it: those at the top, and tags.
inline bool is_replaceable(std::string_view key) {
  return key.find('/') == std::string_view::npos || key.starts_with("tags/");
}

/// The one folder that workers write to. Over HTTP it lists one key, which has all its reports.
inline constexpr const char* kReportsFolder = "workers";
inline constexpr const char* kAllReportsKey = "workers/all";
inline bool is_report_key(std::string_view key) { return key.starts_with("workers/"); }

/// Whether a write failed for lack of space. Disks, buckets and Python's stores share no code for
/// that, so it goes by their words.
bool is_full(const Error& error);

/// Store::watch, by reading every `period`.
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
