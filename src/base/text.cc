#include "base/text.h"

#include <array>
#include <bit>
#include <charconv>
#include <cstdlib>
#include <tuple>

namespace weightpulse {
namespace {

constexpr std::string_view kHexDigits = "0123456789abcdef";

/// Takes one UTF-8 character off `text`. If the UTF-8 is invalid, takes one byte and returns empty.
std::optional<uint32_t> take_character(std::string_view& text) {
  constexpr std::array<uint32_t, 5> kSmallest = {0, 0, 0x80, 0x800, 0x10000};
  const ByteView bytes = as_bytes(text);
  text.remove_prefix(1);
  const auto length = static_cast<size_t>(std::countl_one(bytes[0]));
  if (length == 0) return bytes[0];
  if (length == 1 || length > 4 || bytes.size() < length) return std::nullopt;
  uint32_t code = bytes[0] & (0x7FU >> length);
  for (const uint8_t byte : bytes.subspan(1, length - 1)) {
    if (byte >> 6 != 2) return std::nullopt;
    code = code << 6 | (byte & 0x3FU);
  }
  if (code < kSmallest[length] || code > 0x10FFFF || code >> 11 == 0xD800 >> 11)
    return std::nullopt;
  text.remove_prefix(length - 1);
  return code;
}

/// Controls, line separators, and whatever changes the direction of text.
bool steers_a_terminal(uint32_t code) {
  const auto in = [&](uint32_t first, uint32_t last) { return code >= first && code <= last; };
  return in(0, 0x1F) || in(0x7F, 0x9F) || code == 0x61C || in(0x200E, 0x200F) ||
         in(0x2028, 0x202E) || in(0x2066, 0x206F);
}

}  // namespace

std::string printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const std::string_view before = text;
    const std::optional<uint32_t> code = take_character(text);
    if (code && !steers_a_terminal(*code)) {
      out += before.substr(0, before.size() - text.size());
    } else if (code > 0x7FU) {
      out +=
          "\\u" + to_hex(std::array{static_cast<uint8_t>(*code >> 8), static_cast<uint8_t>(*code)});
    } else {
      out += "\\x" + to_hex(as_bytes(before.substr(0, 1)));
    }
  }
  return out;
}

std::string quote(std::string_view text) { return '"' + printable(text) + '"'; }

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
  // A run of digits sorts as '0', then by its length and digits without leading zeros.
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
  uint8_t all_bits = 0;
  for (const char byte : text) all_bits |= byte;
  if (all_bits < 0x80) return true;
  while (!text.empty()) {
    if (!take_character(text)) return false;
  }
  return true;
}

std::string lower_case(std::string_view text) {
  std::string out(text);
  for (char& c : out) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return out;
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
