#pragma once

#include <weightpulse/bytes.h>

#include <optional>
#include <sstream>
#include <string>

namespace weightpulse {

/// Joins anything that can be streamed. Paths come out in quotes.
template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// `text` in quotes and `printable`, for names that come from outside.
std::string quote(std::string_view text);

std::string to_hex(ByteView bytes);
/// Takes lower-case digits only, so that bytes have one spelling.
std::optional<Bytes> from_hex(std::string_view text);

/// The value of `text`, if `text` is all decimal digits and fits in 64 bits.
std::optional<uint64_t> parse_number(std::string_view text);

/// Orders runs of digits by their value, so that "layers.9" precedes "layers.10".
bool natural_less(std::string_view a, std::string_view b);

/// The deepest JSON nesting that is accepted. Copying a deeper tree could overflow the stack.
inline constexpr size_t kMaxNesting = 128;
bool is_nested_too_deeply(std::string_view json);

bool is_utf8(std::string_view text);
std::string lower_case(std::string_view text);
std::string_view trim(std::string_view text);
/// `text` without a leading UTF-8 byte order mark.
std::string_view skip_bom(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

/// The variable's value, unless it is unset or empty.
std::optional<std::string> environment(const char* name);

}  // namespace weightpulse
