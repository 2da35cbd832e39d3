#include "stream/format/objects.h"

#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr size_t kHashBytes = sizeof(Sha256);

}  // namespace

Upload::Upload(const Keyring& keyring, Bytes salt) {
  if (!keyring.encrypts()) return;
  salt_ = salt.empty() ? random_bytes(Keyring::kSaltBytes) : std::move(salt);
  key_ = keyring.derive("object", salt_);
}

void Upload::append(ByteView bytes) {
  const size_t capacity = kChunkBytes - tag_bytes(salt_);
  while (!bytes.empty()) {
    const ByteView part = bytes.first(std::min(bytes.size(), capacity - chunk_.size()));
    chunk_.insert(chunk_.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (chunk_.size() == capacity) close_chunk();
  }
}

void Upload::close_chunk() {
  Bytes encrypted;
  if (!salt_.empty()) encrypt(key_, hashes_.size() / kHashBytes, chunk_, encrypted);
  const Bytes& stored = salt_.empty() ? chunk_ : encrypted;
  const Sha256 hash = sha256(stored);
  hashes_.insert(hashes_.end(), hash.begin(), hash.end());
  stored_.append(stored);
  chunk_.clear();
}

void Upload::finish() {
  if (!chunk_.empty()) close_chunk();
  chunk_ = Bytes();
}

ObjectRef Upload::ref(uint64_t number) const {
  const std::string hash = hashes_.size() == kHashBytes ? to_hex(hashes_) : to_hex(sha256(hashes_));
  return {concat(key_names::numbered(key_names::kObjects, number), "-", hash), size(), salt_};
}

ObjectRef Upload::send(Store& store, uint64_t number) const {
  ObjectRef object = ref(number);
  if (hashes_.size() != kHashBytes)
    store.put(concat(object.key, key_names::kChunkList), BlobView(hashes_));
  store.put(object.key, stored_);
  return object;
}

bool is_stored(Store& store, const ObjectRef& object) {
  return std::ranges::all_of(object.keys(), [&](const std::string& key) {
    const ReadOptions range = {.offset = key == object.key ? object.size - 1 : 0, .length = 1};
    return !store.get(key, range).value_or(Bytes()).empty();
  });
}

}  // namespace weightpulse
