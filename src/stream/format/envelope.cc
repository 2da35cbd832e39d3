#include "stream/format/envelope.h"

#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {
namespace {

constexpr std::string_view kSignature = "weightpulse-record ";
constexpr std::string_view kClear = " clear";
constexpr std::string_view kEncrypted = " encrypted";
constexpr std::string_view kUnsigned = "unsigned";

std::string decrypt_body(std::string_view line, const Keyring& keyring) {
  Bytes bytes = from_hex(line).value_or(Bytes());
  if (bytes.size() > Keyring::kSaltBytes) {
    const Sha256 key = keyring.derive("record", ByteView(bytes).first(Keyring::kSaltBytes));
    bytes.erase(bytes.begin(), bytes.begin() + Keyring::kSaltBytes);
    if (decrypt(key, 0, bytes)) return std::string(as_text(bytes));
  }
  throw TrustError("it was encrypted with another secret, or altered");
}

}  // namespace

Bytes seal(std::string_view body, const Keyring& keyring, int format) {
  std::string text = concat(kSignature, format, kClear, "\n", body, "\n");
  if (keyring.encrypts()) {
    Bytes bytes = random_bytes(Keyring::kSaltBytes);
    encrypt(keyring.derive("record", bytes), 0, as_bytes(body), bytes);
    text = concat(kSignature, format, kEncrypted, "\n", to_hex(bytes), "\n");
  }
  text +=
      concat(keyring.signs() ? to_hex(keyring.sign(as_bytes(text))) : std::string(kUnsigned), "\n");
  text += to_hex(sha256(as_bytes(text))) + "\n";
  return {text.begin(), text.end()};
}

void check_sealed(ByteView sealed, const std::string& label) {
  if (!as_text(sealed).starts_with(kSignature))
    throw CorruptData(concat(label, " is damaged, or is not part of a weightpulse stream"));
  // Every format ends with this checksum, so that damage is never taken for a newer format.
  constexpr size_t kChecksumBytes = 65;
  const size_t checked = sealed.size() - std::min(sealed.size(), kChecksumBytes);
  if (as_text(sealed.subspan(checked)) != to_hex(sha256(sealed.first(checked))) + "\n") {
    throw CorruptData(concat(label, " is damaged or cut short"));
  }
}

Unsealed unseal(ByteView sealed, const Keyring& keyring, const std::string& label) {
  check_sealed(sealed, label);
  const std::vector<std::string_view> lines = split(as_text(sealed), '\n');
  const std::string_view format = lines[0].substr(kSignature.size());
  const std::string_view form =
      format.starts_with('1') || format.starts_with('2') ? format.substr(1) : "";
  if (form != kClear && form != kEncrypted) {
    throw UnsupportedFormat(
        concat(label, " has the format ", quote(format.substr(0, 20)),
               ", but this release reads formats 1 and 2; upgrade weightpulse"));
  }
  if (lines.size() != 5) throw CorruptData(concat(label, " does not have four lines"));
  try {
    const ByteView message = sealed.first(lines[0].size() + lines[1].size() + 2);
    const Bytes signature = from_hex(lines[2]).value_or(Bytes());
    if (keyring.checks_signatures()) keyring.check(message, signature);
    if (form == kEncrypted && !keyring.encrypts())
      throw TrustError("it is encrypted, so it needs the stream's secret");
    if (form == kClear && keyring.encrypts())
      throw TrustError("a secret was given, but it is not encrypted");
    return {keyring.encrypts() ? decrypt_body(lines[1], keyring) : std::string(lines[1]),
            keyring.checks_signatures() || Keyring::is_valid(message, signature)};
  } catch (const TrustError& error) {
    throw TrustError(concat(label, " is refused: ", error.what()));
  }
}

}  // namespace weightpulse
