#pragma once

#include <weightpulse/stream.h>

#include "base/crypto.h"

struct evp_pkey_st;

namespace weightpulse {

/// The keys that StreamOptions names, loaded. Threads may share it.
class Keyring {
 public:
  /// Throws InvalidArgument for a file that is not the right kind of key.
  explicit Keyring(const StreamOptions& options);

  bool signs() const { return signer_ != nullptr; }
  bool checks_signatures() const { return !trusted_.empty(); }
  bool encrypts() const { return !secret_.empty(); }

  /// The public key, then the signature of `message`.
  Bytes sign(ByteView message) const;
  /// Throws TrustError unless `signature` is a trusted key's, over `message`.
  void check(ByteView message, ByteView signature) const;
  /// Whether `signature` is over `message`, by the key that it names.
  static bool is_valid(ByteView message, ByteView signature);
  /// The cipher key for one record or object.
  Sha256 derive(std::string_view purpose, ByteView salt) const;

  static constexpr size_t kSaltBytes = 16;

 private:
  using Key = std::shared_ptr<evp_pkey_st>;
  Key signer_;
  std::vector<Key> trusted_;
  Bytes secret_;
};

}  // namespace weightpulse
