#include "store/s3/ini.h"

#include "base/text.h"

namespace weightpulse {

bool read_ini_section(std::string_view text, std::string_view wanted,
                      std::map<std::string, std::string>& settings) {
  bool found = false;
  bool inside = false;
  size_t depth = SIZE_MAX;
  std::string outer;
  for (const std::string_view raw : split(skip_bom(text), '\n')) {
    const std::string_view line = trim(raw);
    if (line.empty() || line.starts_with('#') || line.starts_with(';')) continue;
    if (line.starts_with('[')) {
      inside = trim(line.substr(1, line.find(']') - 1)) == wanted;
      found = found || inside;
      depth = SIZE_MAX;
      continue;
    }
    // A line that is indented further belongs to a sub-section, such as `s3 =`.
    const size_t indent = raw.find_first_not_of(" \t");
    const size_t equals = line.find_first_of("=:");
    if (!inside || equals == std::string_view::npos) continue;
    const std::string name = lower_case(trim(line.substr(0, equals)));
    settings[indent > depth ? concat(outer, ".", name) : name] = trim(line.substr(equals + 1));
    if (indent > depth) continue;
    depth = indent;
    outer = name;
  }
  return found;
}

}  // namespace weightpulse
