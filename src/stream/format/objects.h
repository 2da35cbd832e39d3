#pragma once

#include "base/spool.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// How many bytes encryption adds to each chunk.
inline size_t tag_bytes(const Bytes& salt) { return salt.empty() ? 0 : kTagBytes; }
/// The size of an object without the bytes that encryption adds.
uint64_t plain_size(const ObjectRef& object);

/// An object on its way to the store, encrypted and hashed as it is written, one chunk per thread.
class Upload {
 public:
  /// With the `salt` of a stored object, the same bytes make that object again.
  explicit Upload(const StreamContext& context, Bytes salt = {});

  void append(ByteView bytes);
  Sink sink() {
    return [this](ByteView bytes) { append(bytes); };
  }
  /// Ends the writing.
  void finish();
  uint64_t size() const { return stored_.size(); }

  /// The reference that the object has once stored. The object may be deleted with version
  /// `number`, unless a later version shares it.
  ObjectRef ref(uint64_t number) const;
  ObjectRef send(Store& store, uint64_t number) const;

 private:
  void close_chunks();

  Bytes salt_;
  Sha256 key_ = {};
  unsigned threads_;
  std::vector<Bytes> chunks_;  ///< One buffer for each thread, reused from round to round.
  size_t full_ = 0;
  Bytes hashes_;
  Spool stored_;
};

/// Whether the store has all of an object, going by its last byte.
bool is_stored(Store& store, const ObjectRef& object);

}  // namespace weightpulse
