#pragma once

#include <deque>

#include "base/buffer.h"
#include "base/sink.h"
#include "base/spool.h"
#include "stream/format/context.h"
#include "stream/format/record.h"

namespace weightpulse {

/// How many bytes encryption adds to each chunk.
inline size_t tag_bytes(const Bytes& salt) { return salt.empty() ? 0 : kTagBytes; }
/// The size of an object without the bytes that encryption adds.
uint64_t plain_size(const ObjectRef& object);

/// An object on its way to the store. The thread that fills a chunk encrypts and hashes it. The
/// first chunks stay in memory, and the others go to temporary files.
class Upload final : public Blob {
 public:
  /// With the `salt` of a stored object, the same bytes make that object again.
  explicit Upload(const StreamContext& context, Bytes salt = {});

  /// Appends to the object, which must not move while the sink is in use.
  Sink sink();
  void append(ByteView bytes) { sink()(bytes); }
  /// Ends the writing, once all the sink's copies have run.
  void finish();

  /// The stored bytes, after `finish`.
  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override;
  /// The reference that the object has once stored. The object may be deleted with version
  /// `number`, unless a later version shares it.
  ObjectRef ref(uint64_t number) const;
  ObjectRef send(Store& store, uint64_t number) const;

 private:
  struct Chunk {
    size_t number;
    const File* file;  ///< Null if the chunk stays in `bytes`.
    Buffer<uint8_t> bytes = {};
    std::atomic<size_t> filled = 0;
    Sha256 hash = {};
  };

  size_t capacity() const;
  Chunk& open_chunk();
  void close(Chunk& chunk) const;
  uint64_t offset_in_file(const Chunk& chunk) const;

  Bytes salt_;
  Sha256 key_ = {};
  /// Chunks take turns among this many files, since Linux lets one thread at a time write to each.
  size_t stripes_;
  std::deque<File> files_;
  std::vector<std::unique_ptr<Chunk>> chunks_;
  size_t room_ = 0;  ///< The bytes that still fit in the last chunk.
  uint64_t size_ = 0;
  Bytes hashes_;
};

/// Whether the store has all of an object, going by its last byte.
bool is_stored(Store& store, const ObjectRef& object);

}  // namespace weightpulse
