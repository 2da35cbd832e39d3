#include "stream/format/keyring.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <openssl/pem.h>
#include <weightpulse/error.h>

#include <algorithm>

#include "base/file.h"
#include "base/fork.h"
#include "base/text.h"

namespace weightpulse {
namespace {

using Key = std::shared_ptr<EVP_PKEY>;
using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Context = std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)>;

constexpr size_t kPublicBytes = 32;
constexpr size_t kSignatureBytes = 64;
constexpr size_t kSecretBytes = 32;
constexpr uint64_t kMaxKeyFileBytes = 1 << 20;

/// Whether a public key is a point of small order. Such a point has no private key, and OpenSSL
/// lets anyone sign for it.
bool is_weak(ByteView key) {
  // The y coordinates 0, 1, p - 1, p, p + 1, and the two of order 8.
  constexpr std::array<std::string_view, 7> kWeak = {
      "0000000000000000000000000000000000000000000000000000000000000000",
      "0100000000000000000000000000000000000000000000000000000000000000",
      "ecffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
      "edffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
      "eeffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff7f",
      "26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05",
      "c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a"};
  Bytes y(key.begin(), key.end());
  y.back() &= 0x7f;  // The top bit is the sign of x.
  return std::ranges::find(kWeak, to_hex(y)) != kWeak.end();
}

/// Every Ed25519 key in a PEM file that `read` accepts.
std::vector<Key> read_keys(const fs::path& path, decltype(&PEM_read_bio_PUBKEY) read,
                           std::string_view wanted) {
  const Bytes bytes = read_file(local_path(path), kMaxKeyFileBytes);
  const std::string_view text = skip_bom(as_text(bytes));
  const Bio bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
  // Without this, OpenSSL would ask the terminal for a passphrase.
  const auto no_passphrase = [](char*, int, int, void*) { return -1; };
  std::vector<Key> keys;
  while (EVP_PKEY* key = bio ? read(bio.get(), nullptr, no_passphrase, nullptr) : nullptr)
    keys.emplace_back(key, EVP_PKEY_free);
  ERR_clear_error();
  const auto is_other = [](const Key& key) {
    return EVP_PKEY_get_id(key.get()) != EVP_PKEY_ED25519;
  };
  if (keys.empty() || std::ranges::any_of(keys, is_other)) {
    throw InvalidArgument(concat(path, " is not ", wanted, " from `weightpulse keygen`"));
  }
  return keys;
}

Bytes public_bytes(const Key& key) {
  Bytes bytes(kPublicBytes);
  size_t size = bytes.size();
  check_openssl(EVP_PKEY_get_raw_public_key(key.get(), bytes.data(), &size) == 1, "read a key");
  return bytes;
}

template <typename Write>
std::string pem_of(Write write) {
  const Bio bio(BIO_new(BIO_s_mem()), BIO_free);
  check_openssl(bio && write(bio.get()) == 1, "write a key");
  char* data = nullptr;
  const long size = BIO_get_mem_data(bio.get(), &data);
  return {data, static_cast<size_t>(size)};
}

}  // namespace

Keyring::Keyring(const StreamOptions& options) {
  if (!options.sign_key.empty()) {
    signer_ = read_keys(options.sign_key, PEM_read_bio_PrivateKey,
                        "an Ed25519 private key, such as PREFIX.key")
                  .front();
    // A signer checks signatures too, or it would build on forged records and sign the result.
    trusted_.push_back(signer_);
  }
  for (const fs::path& path : options.trust) {
    std::ranges::copy(
        read_keys(path, PEM_read_bio_PUBKEY, "an Ed25519 public key, such as PREFIX.pub"),
        std::back_inserter(trusted_));
  }
  if (!options.secret.empty()) {
    const Bytes file = read_file(local_path(options.secret), kMaxKeyFileBytes);
    secret_ = from_hex(lower_case(trim(skip_bom(as_text(file))))).value_or(Bytes());
    if (secret_.size() != kSecretBytes) {
      throw InvalidArgument(concat(
          options.secret, " is not a secret, such as PREFIX.secret from `weightpulse keygen`"));
    }
  }
}

Bytes Keyring::sign(ByteView message) const {
  const ForkDelay delay;
  Bytes out = public_bytes(signer_);
  out.resize(kPublicBytes + kSignatureBytes);
  size_t size = kSignatureBytes;
  const Context context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  check_openssl(
      context && EVP_DigestSignInit(context.get(), nullptr, nullptr, nullptr, signer_.get()) == 1 &&
          EVP_DigestSign(context.get(), &out[kPublicBytes], &size, message.data(),
                         message.size()) == 1,
      "sign");
  return out;
}

void Keyring::check(ByteView message, ByteView signature) const {
  if (signature.size() != kPublicBytes + kSignatureBytes) throw TrustError("it is not signed");
  const ByteView signer = signature.first(kPublicBytes);
  const auto key = std::ranges::find_if(
      trusted_, [&](const Key& k) { return std::ranges::equal(public_bytes(k), signer); });
  if (key == trusted_.end())
    throw TrustError(
        concat("it is signed by the key ", to_hex(signer.first(8)), ", which is not trusted"));
  if (!is_valid(message, signature)) throw TrustError("its signature is wrong");
}

bool Keyring::is_valid(ByteView message, ByteView signature) {
  const ForkDelay delay;
  if (signature.size() != kPublicBytes + kSignatureBytes) return false;
  if (is_weak(signature.first(kPublicBytes))) return false;
  const Key key(
      EVP_PKEY_new_raw_public_key(EVP_PKEY_ED25519, nullptr, signature.data(), kPublicBytes),
      EVP_PKEY_free);
  const Context context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  check_openssl(key && context &&
                    EVP_DigestVerifyInit(context.get(), nullptr, nullptr, nullptr, key.get()) == 1,
                "verify");
  const bool holds = EVP_DigestVerify(context.get(), &signature[kPublicBytes], kSignatureBytes,
                                      message.data(), message.size()) == 1;
  ERR_clear_error();
  return holds;
}

Sha256 Keyring::derive(std::string_view purpose, ByteView salt) const {
  return hmac_sha256(secret_, as_bytes(concat("weightpulse 1 ", purpose, " ", as_text(salt))));
}

void keygen(const fs::path& prefix) {
  if (!prefix.has_filename() || prefix == "~")
    throw InvalidArgument(concat(prefix, " is a folder; add a name for the keys"));
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
  check_openssl(key != nullptr, "make a key");
  struct Output {
    const char* ending;
    unsigned permissions;
    std::string text;
  };
  const std::array<Output, 3> outputs = {{
      {".key", 0600, pem_of([&](BIO* bio) {
         return PEM_write_bio_PrivateKey(bio, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
       })},
      {".pub", 0644, pem_of([&](BIO* bio) { return PEM_write_bio_PUBKEY(bio, key.get()); })},
      {".secret", 0600, to_hex(random_bytes(kSecretBytes)) + "\n"},
  }};
  const auto refuse = [](const fs::path& path) {
    throw InvalidArgument(concat(path, " already exists, and keys are never overwritten"));
  };
  create_folders(local_path(prefix).parent_path());
  std::vector<PendingFile> files;
  for (const Output& output : outputs) {
    const fs::path path = local_path(prefix).native() + output.ending;
    if (is_present(path)) refuse(path);
    files.emplace_back(path, output.permissions).write(0, as_bytes(output.text));
  }
  for (PendingFile& file : files) {
    if (!file.create()) refuse(file.path());
  }
}

}  // namespace weightpulse
