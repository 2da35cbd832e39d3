#include <weightpulse/error.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "base/clock.h"
#include "base/file.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "store/http/url.h"
#include "store/monitor.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

std::shared_ptr<Store> named_memory_store(std::string_view name) {
  static BriefMutex mutex;
  const std::scoped_lock lock(mutex);
  static std::map<std::string, std::shared_ptr<Store>> stores;
  std::shared_ptr<Store>& store = stores[std::string(name)];
  if (!store) store = memory_store();
  return store;
}

/// Refuses a path that looks like a mistyped URL, since the stream would be published to a local
/// folder where no worker looks.
void refuse_mistyped_url(const fs::path& path) {
  if (is_present(path / kHeadKey)) return;
  refuse_url(path);
  const std::string first = *path.begin();
  const std::string_view host = split(first, ':').front();
  const bool has_port = host != first && parse_number(split(first, ':').back()) >= 80U;
  if (has_port && (host == "localhost" || std::ranges::count(host, '.') >= 2)) {
    throw InvalidArgument(concat(
        path, " looks like a server's address; put http:// before it, or ./ if it is a folder"));
  }
}

}  // namespace

void check_key(std::string_view key) {
  for (const std::string_view part : split(key, '/')) {
    if (part.empty() || part.starts_with('.') || percent_encode(part) != part) {
      throw InvalidArgument(concat(quote(key), " is not a valid key"));
    }
  }
}

Bytes read_range(const Blob& object, const ReadOptions& options) {
  const uint64_t size = object.size();
  const uint64_t offset = std::min(options.offset, size);
  Bytes bytes(std::min(options.length, size - offset));
  object.read(offset, bytes);
  return bytes;
}

bool is_full(const Error& error) {
  const std::string message = lower_case(error.what());
  return std::ranges::any_of(
      std::array{"no space left", "quota", "answered 507"},
      [&](const char* words) { return message.find(words) != std::string::npos; });
}

std::optional<Bytes> poll_key(Store& store, const std::string& key, uint64_t limit,
                              const std::optional<Bytes>& known, Seconds timeout, Seconds period) {
  const auto deadline = deadline_after(timeout);
  while (true) {
    std::optional<Bytes> bytes = store.get(key, {.length = limit});
    if (bytes != known || Clock::now() >= deadline) return bytes;
    note_answer();
    pause_for(std::min<Seconds>(period, deadline - Clock::now()));
  }
}

std::optional<Bytes> Store::watch(const std::string& key, uint64_t limit,
                                  const std::optional<Bytes>& known, Seconds timeout) {
  return poll_key(*this, key, limit, known, timeout, Seconds(is_local() ? 0.01 : 0.5));
}

std::shared_ptr<Store> open_store(std::string_view url, const StoreOptions& options) {
  if (url.empty()) throw InvalidArgument("the URL of the stream is empty");
  if (!(options.timeout > Seconds(0)))
    throw InvalidArgument("the store's timeout must be above zero");
  const size_t colon = url.find("://");
  if (colon == std::string_view::npos) {
    refuse_mistyped_url(url);
    return directory_store(local_path(url));
  }
  const std::string scheme = lower_case(url.substr(0, colon));
  std::string_view rest = url.substr(colon + 3);
  if (scheme == "s3") return s3_store(rest, options);
  if (scheme == "http" || scheme == "https") return http_store(url, options);
  if (scheme == "memory") return named_memory_store(rest);
  if (scheme == "file") {
    if (rest.starts_with("localhost/")) rest.remove_prefix(rest.find('/'));
    if (!rest.starts_with('/'))
      throw InvalidArgument("a file URL needs an absolute path, as in file:///data/run");
    return directory_store(percent_decode(rest));
  }
  throw InvalidArgument(
      concat("unknown URL scheme ", quote(scheme),
             "; use a path, file://, s3:// or http(s)://, or FsspecStore in Python"));
}

}  // namespace weightpulse
