#include "stream/format/objects.h"

#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr size_t kHashBytes = sizeof(Sha256);
constexpr size_t kChunksInMemory = Spool::kMemoryLimit / kChunkBytes;
constexpr unsigned kMaxStripes = 8;
/// Up to this size an object is copied at once, and takes only the memory that it needs.
constexpr size_t kSmallBytes = 256 << 10;

}  // namespace

uint64_t plain_size(const ObjectRef& object) {
  const uint64_t tags = divide_up(object.size, kChunkBytes) * tag_bytes(object.salt);
  return object.size - std::min(object.size, tags);
}

Upload::Upload(const StreamContext& context, Bytes salt)
    : stripes_(std::min(threads_for(context.execution(), UINT64_MAX), kMaxStripes)) {
  if (!context.keyring().encrypts()) return;
  salt_ = salt.empty() ? random_bytes(Keyring::kSaltBytes) : std::move(salt);
  key_ = context.keyring().derive("object", salt_);
}

size_t Upload::capacity() const { return kChunkBytes - tag_bytes(salt_); }

uint64_t Upload::offset_in_file(const Chunk& chunk) const {
  return (chunk.number - kChunksInMemory) / stripes_ * kChunkBytes;
}

Upload::Chunk& Upload::open_chunk() {
  if (room_ != 0) return *chunks_.back();
  const size_t number = chunks_.size();
  const File* file = nullptr;
  if (number >= kChunksInMemory) {
    if (files_.size() < stripes_) files_.push_back(File::temporary());
    file = &files_[(number - kChunksInMemory) % stripes_];
  }
  Chunk& chunk = *chunks_.emplace_back(new Chunk{number, file});
  room_ = capacity();
  size_ += tag_bytes(salt_);
  return chunk;
}

Sink Upload::sink() {
  return Sink([this](ByteView bytes) {
    std::vector<Sink::Copy> copies;
    while (!bytes.empty()) {
      Chunk& chunk = open_chunk();
      const ByteView some = bytes.first(std::min(bytes.size(), room_));
      if (size_ + some.size() <= kSmallBytes) {
        chunk.bytes.append(some);
        chunk.bytes.room(kTagBytes);
        chunk.filled += some.size();
      } else {
        // This moves the bytes only before the chunk's first copy.
        const size_t lacking = kChunkBytes - chunk.bytes.size();
        chunk.bytes.room(lacking);
        chunk.bytes.extend(lacking);
        copies.emplace_back([this, &chunk, some, to = &chunk.bytes[capacity() - room_]] {
          std::ranges::copy(some, to);
          if (chunk.filled.fetch_add(some.size()) + some.size() == capacity()) close(chunk);
        });
      }
      bytes = bytes.subspan(some.size());
      room_ -= some.size();
      size_ += some.size();
    }
    return Sink::all_of(std::move(copies));
  });
}

void Upload::close(Chunk& chunk) const {
  const MutableByteView stored(chunk.bytes.data(), chunk.filled + tag_bytes(salt_));
  if (!salt_.empty()) {
    Bytes encrypted;
    encrypt(key_, chunk.number, stored.first(chunk.filled), encrypted);
    std::ranges::copy(encrypted, stored.begin());
  }
  chunk.hash = sha256(stored);
  if (chunk.file == nullptr) return;
  chunk.file->write(offset_in_file(chunk), stored);
  chunk.bytes = {};
}

void Upload::finish() {
  if (std::exchange(room_, 0) != 0) close(*chunks_.back());
  for (const auto& chunk : chunks_) std::ranges::copy(chunk->hash, std::back_inserter(hashes_));
}

void Upload::read(uint64_t offset, MutableByteView out) const {
  check_range(offset, out.size(), size_);
  while (!out.empty()) {
    const Chunk& chunk = *chunks_[offset / kChunkBytes];
    const size_t at = offset % kChunkBytes;
    const MutableByteView some = out.first(std::min(out.size(), kChunkBytes - at));
    if (chunk.file != nullptr) {
      chunk.file->read(offset_in_file(chunk) + at, some);
    } else {
      std::copy_n(&chunk.bytes[at], some.size(), some.begin());
    }
    out = out.subspan(some.size());
    offset += some.size();
  }
}

ObjectRef Upload::ref(uint64_t number) const {
  const std::string hash = hashes_.size() == kHashBytes ? to_hex(hashes_) : to_hex(sha256(hashes_));
  return {concat(key_names::numbered(key_names::kObjects, number), "-", hash), size(), salt_};
}

ObjectRef Upload::send(Store& store, uint64_t number) const {
  ObjectRef object = ref(number);
  // The long upload goes first, so that a prune finds nothing of a tag's anchor meanwhile.
  store.put(object.key, *this);
  if (hashes_.size() != kHashBytes)
    store.put(concat(object.key, key_names::kChunkList), BlobView(hashes_));
  return object;
}

bool is_stored(Store& store, const ObjectRef& object) {
  return std::ranges::all_of(object.keys(), [&](const std::string& key) {
    const ReadOptions range = {.offset = key == object.key ? object.size - 1 : 0, .length = 1};
    return !store.get(key, range).value_or(Bytes()).empty();
  });
}

}  // namespace weightpulse
