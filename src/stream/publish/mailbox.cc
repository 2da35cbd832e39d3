#include "stream/publish/mailbox.h"

#include <weightpulse/error.h>

#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {

Mailbox::Mailbox(Group& group, uint64_t sequence) : sequence_(sequence) {
  const Bytes shared = group.exchange(random_bytes(sizeof(Sha256))).front();
  names_ = hmac_sha256(shared, as_bytes("names"));
  secret_ = hmac_sha256(shared, as_bytes("secret"));
}

std::string Mailbox::key_of(unsigned rank) const {
  return concat(
      key_names::numbered(key_names::kObjects, sequence_), key_names::kMailMark,
      to_hex(hmac_sha256(names_, as_bytes(concat(rank)))).substr(key_names::kMailMark.size() - 1));
}

void Mailbox::post(Store& store, unsigned rank, ByteView message) const {
  Bytes sealed;
  encrypt(secret_, rank, message, sealed);
  store.put(key_of(rank), BlobView(sealed));
}

std::optional<Bytes> Mailbox::look(Store& store, unsigned rank) const {
  constexpr uint64_t kMostBytes = 1 << 30;
  std::optional<Bytes> message = store.get(key_of(rank), {.length = kMostBytes});
  if (message && !decrypt(secret_, rank, *message))
    throw CorruptData(concat("what rank ", rank, " left in ", store.name(), " has been altered"));
  return message;
}

}  // namespace weightpulse
