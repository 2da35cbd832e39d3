#include "stream/envelope.h"

#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {
namespace {

constexpr std::string_view kSignature = "weightpulse-record ";
constexpr std::string_view kClear = "weightpulse-record 1 clear";
constexpr std::string_view kEncrypted = "weightpulse-record 1 encrypted";
constexpr std::string_view kUnsigned = "unsigned";

std::string decrypt_body(std::string_view line, const Keys& keys) {
  Bytes bytes = from_hex(line).value_or(Bytes());
  if (bytes.size() > Keys::kSaltBytes) {
    const Sha256 key = keys.derive("record", ByteView(bytes).first(Keys::kSaltBytes));
    bytes.erase(bytes.begin(), bytes.begin() + Keys::kSaltBytes);
    if (decrypt(key, 0, bytes)) return std::string(as_text(bytes));
  }
  throw TrustError("it was encrypted with another secret, or altered");
}

}  // namespace

Bytes seal(std::string_view body, const Keys& keys) {
  std::string text = concat(kClear, "\n", body, "\n");
  if (keys.encrypts()) {
    Bytes bytes = random_bytes(Keys::kSaltBytes);
    encrypt(keys.derive("record", bytes), 0, as_bytes(body), bytes);
    text = concat(kEncrypted, "\n", to_hex(bytes), "\n");
  }
  text += concat(keys.signs() ? to_hex(keys.sign(as_bytes(text))) : std::string(kUnsigned), "\n");
  text += to_hex(sha256(as_bytes(text))) + "\n";
  return {text.begin(), text.end()};
}

Unsealed unseal(ByteView sealed, const Keys& keys, const std::string& label) {
  const std::vector<std::string_view> lines = split(as_text(sealed), '\n');
  if (!lines[0].starts_with(kSignature))
    throw CorruptData(concat(label, " is damaged, or is not part of a weightpulse stream"));
  // Every format ends with this checksum, so that damage is never taken for a newer format.
  constexpr size_t kChecksumBytes = 65;
  const size_t checked = sealed.size() - std::min(sealed.size(), kChecksumBytes);
  if (as_text(sealed.subspan(checked)) != to_hex(sha256(sealed.first(checked))) + "\n") {
    throw CorruptData(concat(label, " is damaged or cut short"));
  }
  if (lines[0] != kClear && lines[0] != kEncrypted) {
    throw UnsupportedFormat(concat(label, " has the format ",
                                   quote(lines[0].substr(kSignature.size(), 20)),
                                   ", but this release reads format 1; upgrade weightpulse"));
  }
  if (lines.size() != 5) throw CorruptData(concat(label, " does not have four lines"));
  try {
    if (keys.checks_signatures()) {
      keys.check(sealed.first(lines[0].size() + lines[1].size() + 2),
                 from_hex(lines[2]).value_or(Bytes()));
    }
    if (lines[0] == kEncrypted && !keys.encrypts())
      throw TrustError("it is encrypted, so it needs the stream's secret");
    if (lines[0] == kClear && keys.encrypts())
      throw TrustError("a secret was given, but it is not encrypted");
    return {keys.encrypts() ? decrypt_body(lines[1], keys) : std::string(lines[1]),
            lines[2] != kUnsigned};
  } catch (const TrustError& error) {
    throw TrustError(concat(label, " is refused: ", error.what()));
  }
}

}  // namespace weightpulse
