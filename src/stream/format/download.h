#pragma once

#include <atomic>
#include <exception>

#include "stream/format/context.h"
#include "stream/format/download_area.h"

namespace weightpulse {

/// The SHA-256, in hex, with which an object's key ends.
std::string_view hash_in(std::string_view key);
/// Gets a range of an object whose hash `is_right` checks. Throws NotFound or CorruptData.
Bytes get_checked(const StreamContext& context, const std::string& key, ReadOptions range,
                  const std::function<bool(ByteView)>& is_right);

/// An object's plain bytes, or why the store's copy is of no use.
struct Downloaded {
  std::shared_ptr<const Blob> blob;
  std::exception_ptr fault;
};

/// Fetches the chunks of `objects` that `area` lacks, over several connections, and checks each. A
/// missing or damaged object does not stop the others; a failing store throws.
std::vector<Downloaded> download(const StreamContext& context, std::span<const ObjectRef> objects,
                                 DownloadArea& area);
/// Downloads one object, and throws if it is missing or damaged.
std::shared_ptr<const Blob> download(const StreamContext& context, const ObjectRef& object);

/// As `download`, but a chunk is fetched only when first read, and any fault is thrown by that
/// read. `fetched` counts the downloaded bytes. `context` must outlive the results.
std::vector<Downloaded> download_lazily(const StreamContext& context,
                                        std::span<const ObjectRef> objects, DownloadArea& area,
                                        const std::shared_ptr<std::atomic<uint64_t>>& fetched);

}  // namespace weightpulse
