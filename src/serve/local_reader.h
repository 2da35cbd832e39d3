#pragma once

#include <weightpulse/store.h>

#include <mutex>

#include "base/spool.h"

namespace weightpulse {

/// Opens ranges of a local store's keys without holding their bytes. Threads may share it.
class LocalReader {
 public:
  explicit LocalReader(Store& store) : store_(store) {}

  /// As Store::get, but null if there is no such key.
  std::shared_ptr<const Blob> open(const std::string& key, const ReadOptions& range);

 private:
  std::shared_ptr<const Blob> open_changing(const std::string& key);

  Store& store_;
  std::mutex mutex_;
  std::weak_ptr<const Blob> last_changing_;
};

}  // namespace weightpulse
