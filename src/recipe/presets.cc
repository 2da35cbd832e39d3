// The groups that compressed-tensors knows by name.
#include "base/text.h"
#include "recipe/method.h"

namespace weightpulse {
namespace {

Config numbers(const char* type, int bits, const char* strategy, int group_size = 0) {
  Config fields = {{"num_bits", bits}, {"type", type}, {"symmetric", true}, {"strategy", strategy}};
  if (group_size != 0) fields["group_size"] = group_size;
  return fields;
}

Config with(Config fields, const char* key, Config value) {
  fields[key] = std::move(value);
  return fields;
}

Config dynamic(Config fields) { return with(std::move(fields), "dynamic", true); }

Config group(Config weights, Config activations = {}) {
  return {{"weights", std::move(weights)}, {"input_activations", std::move(activations)}};
}

std::map<std::string, Config> all_presets() {
  const auto integers = [](int bits) { return numbers("int", bits, "group", 128); };
  const auto tokens = [](const char* type, int bits) {
    return dynamic(numbers(type, bits, "token"));
  };
  const auto mx = [](int bits) {
    return with(numbers("float", bits, "group", 32), "scale_dtype", "torch.uint8");
  };
  const Config nv =
      with(numbers("float", 4, "tensor_group", 16), "scale_dtype", "torch.float8_e4m3fn");
  const Config fp8_groups = dynamic(numbers("float", 8, "group", 128));
  const Config int8 = group(numbers("int", 8, "channel"), tokens("int", 8));
  std::map<std::string, Config> presets = {
      {"unquantized", group({})},
      {"int8", int8},
      {"w8a8", int8},
      {"w4a16_asym", group(with(integers(4), "symmetric", false))},
      {"w4afp8", group(integers(4), tokens("float", 8))},
      {"fp8", group(numbers("float", 8, "tensor"), numbers("float", 8, "tensor"))},
      {"fp8_dynamic", group(numbers("float", 8, "channel"), tokens("float", 8))},
      {"fp8_block",
       group(with(numbers("float", 8, "block"), "block_structure", {128, 128}), fp8_groups)},
      {"nvfp4a16", group(nv)},
      {"nvfp4", group(nv, with(nv, "dynamic", "local"))},
      {"mxfp4xfp8", group(mx(4), fp8_groups)},
  };
  for (const int bits : {4, 8}) {
    presets[concat("mxfp", bits, "a16")] = group(mx(bits));
    presets[concat("mxfp", bits)] = group(mx(bits), dynamic(mx(bits)));
  }
  for (int bits = 2; bits <= 8; ++bits) {
    presets[concat("w", bits, "a16")] = group(integers(bits));
    if (bits < 8) presets[concat("w", bits, "a8")] = group(integers(bits), tokens("int", 8));
    if (bits <= 4) presets[concat("w", bits, "a4")] = group(integers(bits), tokens("int", 4));
  }
  return presets;
}

}  // namespace

Config preset_group(const std::string& name) {
  const std::map<std::string, Config> presets = all_presets();
  const auto found = presets.find(lower_case(name));
  return found == presets.end() ? Config() : found->second;
}

}  // namespace weightpulse
