#include "checkpoint/config_json.h"

#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {
namespace {

const Config kNone;
constexpr std::array<std::string_view, 3> kNotFinite = {"-Infinity", "Infinity", "NaN"};

/// The JSON string that stands for one of kNotFinite while the config is in memory.
std::string stand_in(std::string_view word) { return concat(R"("\u0000)", word, "\""); }

std::string with_stand_ins(std::string_view text) {
  std::string result;
  bool is_in_string = false;
  for (size_t at = 0; at < text.size();) {
    const auto word = std::ranges::find_if(
        kNotFinite, [&](std::string_view each) { return text.substr(at).starts_with(each); });
    if (!is_in_string && word != kNotFinite.end()) {
      result += stand_in(*word);
      at += word->size();
      continue;
    }
    if (text[at] == '"') is_in_string = !is_in_string;
    const size_t length = text[at] == '\\' ? 2 : 1;
    result += text.substr(at, length);
    at += length;
  }
  return result;
}

/// JSON's own escapes are units of UTF-16, so the parser does the decoding.
std::string from_utf16(ByteView text) {
  const size_t low = text[0] == 0xFF ? 0 : 1;
  std::string result;
  for (size_t at = 2; at + 1 < text.size(); at += 2) {
    const std::array<uint8_t, 2> unit = {text[at + 1 - low], text[at + low]};
    result += unit[0] == 0 && unit[1] < 0x80 ? std::string(1, static_cast<char>(unit[1]))
                                             : "\\u" + to_hex(unit);
  }
  return result;
}

}  // namespace

Config parse_config(ByteView text, std::string_view label) {
  const bool is_wide =
      as_text(text).starts_with("\xFF\xFE") || as_text(text).starts_with("\xFE\xFF");
  const std::string plain = with_stand_ins(is_wide ? from_utf16(text) : as_text(text));
  if (is_nested_too_deeply(plain)) throw InvalidArgument(concat(label, " is nested too deeply"));
  try {
    return Config::parse(plain);
  } catch (const Config::exception& error) {
    const std::string_view cause = error.what();
    throw InvalidArgument(
        concat(label, " cannot be read as JSON: ", printable(cause.substr(cause.find("] ") + 2))));
  }
}

Bytes dump_config(const Config& config) {
  std::string text = config.dump(2) + "\n";
  for (const std::string_view word : kNotFinite) {
    const std::string marked = stand_in(word);
    for (size_t at = 0; (at = text.find(marked, at)) != std::string::npos;)
      text.replace(at, marked.size(), word);
  }
  return {text.begin(), text.end()};
}

Config config_of(const SideFiles& files, const char* name) {
  const auto found = files.find(name);
  try {
    Config config = found == files.end() ? Config() : parse_config(found->second, name);
    return config.is_object() ? config : Config();
  } catch (const InvalidArgument&) {
    return {};
  }
}

const Config& field(const Config& config, std::string_view key) {
  const auto found = config.find(std::string(key));
  return found == config.end() ? kNone : *found;
}

const Config& text_config(const Config& config) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): any result is a part of `config`.
  return field(config, "text_config").is_object() ? field(config, "text_config") : config;
}

const Config& quantization_config(const Config& config) {
  for (const Config* part : {&config, &text_config(config)}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (field(*part, key).is_object()) return field(*part, key);
    }
  }
  return kNone;
}

}  // namespace weightpulse
