#include "store/s3/ini.h"

#include <weightpulse/error.h>

#include <algorithm>
#include <array>

#include "base/text.h"

namespace weightpulse {
namespace {

/// Unicode's spaces, which AWS's tools strip. Text from a web page often has the no-break ones.
constexpr auto kSpaces = std::to_array<std::string_view>(
    {" ",      "\t",     "\v",     "\f",     "\u0085", "\u00a0", "\u1680", "\u2000",
     "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007", "\u2008",
     "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"});

/// Takes the leading spaces off `text`, and returns how many they were.
size_t take_indent(std::string_view& text) {
  for (size_t count = 0;; ++count) {
    const auto* space = std::ranges::find_if(kSpaces, [&](auto s) { return text.starts_with(s); });
    if (space == kSpaces.end()) return count;
    text.remove_prefix(space->size());
  }
}

std::string_view strip_spaces(std::string_view text) {
  take_indent(text);
  while (true) {
    const auto* space = std::ranges::find_if(kSpaces, [&](auto s) { return text.ends_with(s); });
    if (space == kSpaces.end()) return text;
    text.remove_suffix(space->size());
  }
}

/// A line ends in LF, CR LF or CR.
std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (std::string_view line : split(text, '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    std::ranges::copy(split(line, '\r'), std::back_inserter(lines));
  }
  return lines;
}

/// A heading such as `[profile "my run"]` gives `profile my run`.
std::string section_named_by(std::string_view line) {
  const std::string_view heading = strip_spaces(line.substr(1, line.find(']') - 1));
  for (const std::string_view kind : {"profile", "services"}) {
    if (!heading.starts_with(kind)) continue;
    std::string_view name = heading.substr(kind.size());
    if (take_indent(name) == 0) continue;
    if (name.size() > 1 && (name[0] == '"' || name[0] == '\'') && name.back() == name[0])
      name = name.substr(1, name.size() - 2);
    return concat(kind, " ", name);
  }
  return std::string(heading);
}

bool is_setting_name(std::string_view name) {
  return !name.empty() && std::ranges::all_of(name, [](char c) { return c > ' ' && c <= '~'; });
}

}  // namespace

bool read_ini_section(std::string_view text, const std::string& label, std::string_view wanted,
                      std::map<std::string, std::string>& settings) {
  if (text.find('\0') != std::string_view::npos)
    throw InvalidArgument(concat(label, " is UTF-16, or is not text; save it as UTF-8"));
  bool found = false;
  std::optional<std::string> section;
  std::string outer;        // The last setting that is not part of another.
  size_t depth = SIZE_MAX;  // The indent of `outer`.
  size_t number = 0;
  // A line may hold a secret, so no message quotes one.
  const auto refuse = [&](std::string_view why) {
    throw InvalidArgument(concat("line ", number, " of ", label, " ", why));
  };
  for (std::string_view line : lines_of(skip_bom(text))) {
    ++number;
    const size_t indent = take_indent(line);
    line = strip_spaces(line);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    if (line.starts_with('[')) {
      section = section_named_by(line);
      found = found || section == wanted;
      depth = SIZE_MAX;
      continue;
    }
    if (!section) refuse("comes before any heading, such as [default]");
    if (section != wanted) continue;
    if (!is_utf8(line)) refuse("is not UTF-8; save the file as UTF-8");
    // A line that is indented further belongs to a sub-section, such as `s3 =`.
    const bool is_inner = indent > depth;
    if (is_inner && !settings[outer].empty()) {
      if (outer != "credential_process")
        refuse(concat("is indented, so it would be part of ", quote(outer), "; line the two up"));
      settings[outer] += concat(" ", line);
      continue;
    }
    const size_t equals = line.find_first_of("=:");
    const std::string name = lower_case(strip_spaces(line.substr(0, equals)));
    if (equals == std::string_view::npos || !is_setting_name(name))
      refuse("is not `name = value`, or has an invisible character in its name");
    settings[is_inner ? concat(outer, ".", name) : name] = strip_spaces(line.substr(equals + 1));
    if (is_inner) continue;
    depth = indent;
    outer = name;
  }
  return found;
}

}  // namespace weightpulse
