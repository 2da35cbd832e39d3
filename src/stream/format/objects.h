#pragma once

#include <atomic>
#include <exception>

#include "base/spool.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// An object on its way to the store: encrypted and hashed a chunk at a time as it is written.
class Upload {
 public:
  explicit Upload(const Keyring& keyring);

  void append(ByteView bytes);
  Sink sink() {
    return [this](ByteView bytes) { append(bytes); };
  }
  /// Ends the writing.
  void finish();
  uint64_t size() const { return stored_.size(); }

  /// What it is called once stored. It may be deleted once version `number` is, unless a later
  /// version shares it.
  ObjectRef ref(uint64_t number) const;
  ObjectRef send(Store& store, uint64_t number) const;

 private:
  void close_chunk();

  Bytes salt_;
  Sha256 key_ = {};
  Bytes chunk_;
  Bytes hashes_;
  Spool stored_;
};

/// An object's plain bytes, or why the store's copy is of no use.
struct Downloaded {
  std::shared_ptr<const Blob> blob;
  std::exception_ptr fault;
};

/// Fetches all the chunks of `objects` over several connections, and checks each before it is
/// decrypted. A missing or damaged object does not stop the others; a failing store throws.
std::vector<Downloaded> download(const StreamContext& context, std::span<const ObjectRef> objects);

/// The same, but a chunk is fetched only when it is first read, and faults are thrown then.
/// `fetched` counts the bytes. `context` must outlive the results.
std::vector<Downloaded> download_lazily(const StreamContext& context,
                                        std::span<const ObjectRef> objects,
                                        const std::shared_ptr<std::atomic<uint64_t>>& fetched);

/// Whether the store has all of an object, going by its last byte.
bool is_stored(Store& store, const ObjectRef& object);

}  // namespace weightpulse
