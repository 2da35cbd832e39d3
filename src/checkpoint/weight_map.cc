#include "checkpoint/weight_map.h"

#include <nlohmann/json.hpp>

#include "base/text.h"
#include "tensor/schema.h"

namespace weightpulse {
namespace {

using nlohmann::json;

bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::ranges::find(name, "..") == name.end();
}

}  // namespace

std::map<std::string, std::string> read_weight_map(const fs::path& index) {
  const auto refuse = [&](std::string_view why) { throw CorruptData(concat(index, " ", why)); };
  std::map<std::string, std::string> shards;
  std::string section;
  std::string tensor;
  bool found = false;
  // Returning false drops each value at once, so no tree is built and repeated names are seen.
  const auto collect = [&](int depth, json::parse_event_t event, json& value) {
    if (event == json::parse_event_t::key)
      (depth == 1 ? section : tensor) = value.get<std::string>();
    if (section != "weight_map" || depth == 0) return depth == 0;
    if (event == json::parse_event_t::key) return true;
    if (depth == 1 && event == json::parse_event_t::object_start) found = true;
    if (depth != 2) return true;
    if (!value.is_string() || !stays_inside(value.get<std::string>())) {
      refuse(concat("does not put tensor ", quote(tensor), " in a file within its folder"));
    }
    if (!shards.emplace(tensor, value.get<std::string>()).second)
      refuse(concat("lists tensor ", quote(tensor), " twice"));
    if (shards.size() > kMaxTensors)
      refuse(concat("passes the limit of ", kMaxTensors, " tensors"));
    return false;
  };
  const Bytes text = read_file(index, kMaxIndexBytes);
  if (is_nested_too_deeply(as_text(text)))
    refuse(concat("is nested too deeply: the limit is ", kMaxNesting, " levels"));
  try {
    std::ignore = json::parse(text, collect);
  } catch (const json::parse_error& error) {
    refuse(concat("is not valid JSON in UTF-8, near byte ", error.byte));
  } catch (const json::out_of_range&) {
    refuse("holds a number that is out of range");
  }
  if (!found) refuse("has no \"weight_map\"");
  return shards;
}

}  // namespace weightpulse
