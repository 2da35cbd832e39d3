#include "recipe/method.h"

#include "base/text.h"

namespace weightpulse {

void refuse_key(std::string_view key, const Config& value, std::string_view advice) {
  throw InvalidArgument(concat("the recipe's ", printable(key), " is ", printable(value.dump()),
                               ", which weightpulse does not support", advice.empty() ? "" : "; ",
                               advice));
}

bool is_set(const Config& value) {
  return !value.empty() && value != false && value != 0 && value != "";
}

void check_keys(const Config& config, std::initializer_list<std::string_view> free,
                const Config& choices, const std::string& within) {
  for (const auto& entry : config.items()) {
    const Config& allowed = field(choices, entry.key());
    if (!is_set(entry.value()) || std::ranges::count(free, entry.key()) != 0 ||
        std::find(allowed.begin(), allowed.end(), entry.value()) != allowed.end())
      continue;
    std::string advice;
    for (const Config& each : allowed) advice += (advice.empty() ? "use " : " or ") + each.dump();
    refuse_key(within + entry.key(), entry.value(), advice);
  }
}

std::vector<std::string> names_under(const Config& config, const std::string& key) {
  const Config& list = field(config, key);
  if (list.is_null()) return {};
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), std::mem_fn(&Config::is_string)))
    refuse_key(key, list, "give a list of names");
  return list;
}

void read_block(const Config& block, const std::string& key, kernels::Format& format) {
  const auto is_side = [](const Config& side) {
    return side.is_number_integer() && side > 0 && side <= 1 << 15;
  };
  if (!block.is_array() || block.size() != 2 || !is_side(block[0]) || !is_side(block[1]))
    refuse_key(key, block, "give rows and columns, such as [128, 128]");
  format.height = block[0];
  format.width = block[1];
}

}  // namespace weightpulse
