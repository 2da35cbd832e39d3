#include "stream/format/key_names.h"

#include <iomanip>

#include "base/text.h"

namespace weightpulse::key_names {
namespace {

constexpr int kDigits = 12;

}  // namespace

std::string numbered(std::string_view folder, uint64_t number) {
  return concat(folder, "/", std::setw(kDigits), std::setfill('0'), number);
}

std::optional<uint64_t> number_of(std::string_view key) {
  const std::vector<std::string_view> parts = split(key, '/');
  if (parts.size() != 2 || parts[1].size() < kDigits) return std::nullopt;
  std::string_view rest = parts[1].substr(kDigits);
  if (parts[0] == kObjects) {
    if (rest.ends_with(kChunkList)) rest.remove_suffix(kChunkList.size());
    if (rest.size() != 65 || rest[0] != '-' || !from_hex(rest.substr(1))) return std::nullopt;
  } else if ((parts[0] != kVersions && parts[0] != kCatalogs && parts[0] != kMoves) ||
             !rest.empty()) {
    return std::nullopt;
  }
  return parse_number(parts[1].substr(0, kDigits));
}

bool is_tag(std::string_view key) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz";
  const std::vector<std::string_view> parts = split(key, '/');
  const std::string name = lower_case(parts.back());
  return parts.size() == 2 && parts[0] == kTags && name.size() <= 64 &&
         name.find_first_of(kLetters) == 0 &&
         name.find_first_not_of(concat(kLetters, "0123456789-_.")) == std::string::npos;
}

}  // namespace weightpulse::key_names
