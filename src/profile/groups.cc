#include "profile/groups.h"

#include <map>

#include "base/text.h"

namespace weightpulse {
namespace {

/// The offset just past the first part of a dotted name that is a number, as the "3" of
/// "layers.3.mlp".
std::optional<size_t> end_of_layer(std::string_view name) {
  for (const std::string_view part : split(name, '.')) {
    if (parse_number(part)) return part.data() + part.size() - name.data();
  }
  return std::nullopt;
}

}  // namespace

std::string layer_of(std::string_view name) {
  return std::string(name.substr(0, end_of_layer(name).value_or(name.rfind('.'))));
}

std::string kind_of(std::string_view name) {
  const std::optional<size_t> end = end_of_layer(name);
  if (end && *end < name.size()) name.remove_prefix(*end + 1);
  std::string kind;
  for (const std::string_view part : split(name, '.'))
    kind += concat(kind.empty() ? "" : ".", parse_number(part) ? "*" : part);
  return kind;
}

std::vector<Profile::Group> group_by(const std::vector<Profile::Group>& tensors,
                                     std::string (*key_of)(std::string_view)) {
  std::map<std::string, Profile::Group, decltype(&natural_less)> by_key(natural_less);
  for (const Profile::Group& tensor : tensors) {
    const std::string key = key_of(tensor.name);
    Profile::Group& group = by_key.try_emplace(key, Profile::Group{key}).first->second;
    group.elements += tensor.elements;
    group.changed.resize(tensor.changed.size());
    for (size_t k = 0; k < tensor.changed.size(); ++k) group.changed[k] += tensor.changed[k];
  }
  std::vector<Profile::Group> groups;
  groups.reserve(by_key.size());
  for (auto& [key, group] : by_key) groups.push_back(std::move(group));
  return groups;
}

}  // namespace weightpulse
