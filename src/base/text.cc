#include "base/text.h"

#include <array>
#include <bit>
#include <charconv>
#include <cstdlib>
#include <tuple>

namespace weightpulse {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

}  // namespace

std::string quote(std::string_view text) {
  const bool utf8 = is_utf8(text);
  std::string out = "\"";
  for (const uint8_t byte : as_bytes(text)) {
    if (byte < 0x20 || byte == 0x7F || (byte > 0x7F && !utf8)) {
      out += "\\x" + to_hex({&byte, 1});
    } else {
      out += static_cast<char>(byte);
    }
  }
  return out + '"';
}

std::string to_hex(ByteView bytes) {
  std::string out;
  for (const uint8_t byte : bytes) {
    out += kHexDigits[byte >> 4];
    out += kHexDigits[byte & 15];
  }
  return out;
}

std::optional<Bytes> from_hex(std::string_view text) {
  if (text.size() % 2 != 0 || text.find_first_not_of(kHexDigits) != std::string_view::npos) {
    return std::nullopt;
  }
  Bytes out(text.size() / 2);
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] =
        static_cast<uint8_t>(kHexDigits.find(text[2 * i]) << 4 | kHexDigits.find(text[2 * i + 1]));
  }
  return out;
}

std::optional<uint64_t> parse_number(std::string_view text) {
  uint64_t value = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || stop != text.data() + text.size()) return std::nullopt;
  return value;
}

bool natural_less(std::string_view a, std::string_view b) {
  // A number counts as the digit 0, and then by its length and digits without leading zeros.
  const auto take = [](std::string_view& text) {
    const size_t length = std::min(text.find_first_not_of("0123456789"), text.size());
    std::string_view digits = text.substr(0, length);
    digits.remove_prefix(std::min(digits.find_first_not_of('0'), length));
    const uint8_t first = length != 0 ? '0' : text.front();
    text.remove_prefix(std::max<size_t>(length, 1));
    return std::tuple(first, digits.size(), digits);
  };
  std::string_view rest_a = a;
  std::string_view rest_b = b;
  while (!rest_a.empty() && !rest_b.empty()) {
    if (const auto order = take(rest_a) <=> take(rest_b); std::is_neq(order))
      return std::is_lt(order);
  }
  return rest_a.empty() && rest_b.empty() ? a < b : rest_a.empty();
}

bool is_nested_too_deeply(std::string_view json) {
  size_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < json.size() && depth <= kMaxNesting; ++i) {
    if (json[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += json[i] == '\\' ? 1 : 0;
    } else if (json[i] == '[' || json[i] == '{') {
      ++depth;
    } else if (depth != 0 && (json[i] == ']' || json[i] == '}')) {
      --depth;
    }
  }
  return depth > kMaxNesting;
}

bool is_utf8(std::string_view text) {
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const ByteView bytes = as_bytes(text);
  for (size_t i = 0; i < bytes.size();) {
    const uint8_t lead = bytes[i++];
    const auto length = static_cast<size_t>(std::countl_one(lead));
    if (length == 0) continue;
    if (length == 1 || length > 4 || bytes.size() - i < length - 1) return false;
    uint32_t code = lead & (0x7FU >> length);
    for (size_t k = 1; k < length; ++k, ++i) {
      if (bytes[i] >> 6 != 2) return false;
      code = code << 6 | (bytes[i] & 0x3FU);
    }
    if (code < kSmallest[length] || code > 0x10FFFF || code >> 11 == 0xD800 >> 11) return false;
  }
  return true;
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpace);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpace) + 1 - first);
}

std::string_view skip_bom(std::string_view text) {
  return text.starts_with("\xEF\xBB\xBF") ? text.substr(3) : text;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = text.find(separator)) != std::string_view::npos;) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

std::optional<std::string> environment(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return std::nullopt;
  return value;
}

}  // namespace weightpulse
