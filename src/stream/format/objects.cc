#include "stream/format/objects.h"

#include "base/parallel.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

using key_names::kChunkBytes;

constexpr size_t kHashBytes = sizeof(Sha256);

}  // namespace

uint64_t plain_size(const ObjectRef& object) {
  const uint64_t tags = divide_up(object.size, kChunkBytes) * tag_bytes(object.salt);
  return object.size - std::min(object.size, tags);
}

Upload::Upload(const StreamContext& context, Bytes salt)
    : threads_(threads_for(context.execution(), UINT64_MAX)), chunks_(threads_) {
  if (!context.keyring().encrypts()) return;
  salt_ = salt.empty() ? random_bytes(Keyring::kSaltBytes) : std::move(salt);
  key_ = context.keyring().derive("object", salt_);
}

void Upload::append(ByteView bytes) {
  const size_t capacity = kChunkBytes - tag_bytes(salt_);
  while (!bytes.empty()) {
    Bytes& chunk = chunks_[full_];
    const ByteView part = bytes.first(std::min(bytes.size(), capacity - chunk.size()));
    if (chunk.size() + part.size() > capacity / 16) chunk.reserve(capacity);
    chunk.insert(chunk.end(), part.begin(), part.end());
    bytes = bytes.subspan(part.size());
    if (chunk.size() == capacity && ++full_ == threads_) close_chunks();
  }
}

void Upload::close_chunks() {
  const size_t count = std::ranges::count_if(chunks_, std::not_fn(&Bytes::empty));
  const size_t first = hashes_.size() / kHashBytes;
  hashes_.resize((first + count) * kHashBytes);
  for (size_t i = 0; i < count; ++i) stored_.grow(chunks_[i].size() + tag_bytes(salt_));
  parallel_for(count, threads_, [&](size_t i, unsigned /*worker*/) {
    Bytes encrypted;
    if (!salt_.empty()) encrypt(key_, first + i, chunks_[i], encrypted);
    const Bytes& stored = salt_.empty() ? chunks_[i] : encrypted;
    std::ranges::copy(sha256(stored), &hashes_[(first + i) * kHashBytes]);
    stored_.write((first + i) * kChunkBytes, stored);
    chunks_[i].clear();
  });
  full_ = 0;
}

void Upload::finish() {
  close_chunks();
  chunks_.clear();
}

ObjectRef Upload::ref(uint64_t number) const {
  const std::string hash = hashes_.size() == kHashBytes ? to_hex(hashes_) : to_hex(sha256(hashes_));
  return {concat(key_names::numbered(key_names::kObjects, number), "-", hash), size(), salt_};
}

ObjectRef Upload::send(Store& store, uint64_t number) const {
  ObjectRef object = ref(number);
  // The long upload goes first, so that a prune finds nothing of a tag's anchor meanwhile.
  store.put(object.key, stored_);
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
