// The method "compressed-tensors", which has groups of layers, each with a format of its own.
#include <set>

#include "base/text.h"
#include "recipe/method.h"
#include "recipe/patterns.h"

namespace weightpulse {
namespace {

using kernels::Number;
using kernels::Scaling;

/// Whole names, patterns that start with "re:", and names of classes.
class Targets {
 public:
  void add(const std::string& target) {
    names_.insert(target);
    if (target.starts_with("re:")) patterns_.try_emplace(target, target.substr(3));
  }

  /// The target that fits a layer's name best: a whole name, or else the first pattern.
  std::optional<std::string> by_name(const std::string& name) const {
    if (names_.contains(name)) return name;
    for (const auto& [target, pattern] : patterns_) {
      if (pattern.matches(name)) return target;
    }
    return std::nullopt;
  }
  bool has_class(const std::string& name) const { return names_.contains(name); }

 private:
  std::set<std::string> names_;
  std::map<std::string, Pattern> patterns_;
};

/// Gives the `weights` of a group the fields that the library would fill in.
Config with_defaults(const Config& given) {
  Config weights = given;
  for (const auto& [key, value] :
       {std::pair<const char*, Config>{"num_bits", 8}, {"type", "int"}, {"symmetric", true}}) {
    if (field(weights, key).is_null()) weights[key] = value;
  }
  const Config& size = field(given, "group_size");
  if (field(weights, "strategy").is_null())
    weights["strategy"] = size.is_null() ? "tensor" : size == -1 ? "channel" : "group";
  for (const char* key : {"type", "strategy"}) {
    if (weights[key].is_string()) weights[key] = lower_case(weights[key].get<std::string>());
  }
  return weights;
}

/// The format in which the library would store a group that names none.
std::string usual_format(const Config& group) {
  const Config& weights = group["weights"];
  const bool has_activations = is_set(field(group, "input_activations"));
  if (weights["type"] == "int") return has_activations ? "int-quantized" : "pack-quantized";
  if (weights["num_bits"] == 4)
    return field(weights, "group_size") == 32 ? "mxfp4-pack-quantized" : "nvfp4-pack-quantized";
  if (field(weights, "scale_dtype") == "torch.uint8") return "mxfp8-quantized";
  return has_activations ? "float-quantized" : "naive-quantized";
}

/// The codes of `weights`, if the storage format `stored` can hold them.
kernels::Format codes_of(const Config& weights, const std::string& stored) {
  const Config& bits = weights["num_bits"];
  const bool is_symmetric = is_set(weights["symmetric"]);
  const Scaling plain = is_symmetric ? Scaling::kLargest : Scaling::kRange;
  const bool is_naive = stored == "naive-quantized";
  if (weights["type"] == "int" && bits.is_number_integer() && bits >= 2 && bits <= 8 &&
      (is_naive || stored == "int-quantized" || stored == "pack-quantized"))
    return {Number::kInteger, plain, bits, stored == "pack-quantized"};
  if (weights["type"] == "float" && is_symmetric && bits == 8) {
    if (is_naive || stored == "float-quantized") return {Number::kE4M3, plain};
    if (stored == "mxfp8-quantized") return {Number::kE4M3, Scaling::kNearestPower};
  }
  if (weights["type"] == "float" && is_symmetric && bits == 4) {
    if (stored == "mxfp4-pack-quantized") return {Number::kE2M1, Scaling::kNearestPower, 4, true};
    if (stored == "nvfp4-pack-quantized") return {Number::kE2M1, Scaling::kUnderGlobal, 4, true};
  }
  refuse_key(concat("format for ", is_symmetric ? "" : "asymmetric ",
                    weights["type"].get<std::string>(), bits.dump(), " weights"),
             stored);
}

Scheme scheme_of(const std::string& name, const Config& weights, const std::string& stored) {
  const std::string within = name + ".weights.";
  kernels::Format format = codes_of(weights, stored);
  const bool is_mx = format.scaling == Scaling::kNearestPower;
  const bool is_nv = format.scaling == Scaling::kUnderGlobal;
  Config choices = {{"strategy", Config::array({"channel", "group"})},
                    {"actorder", Config::array({"weight", "static"})}};
  if (format.scaling == Scaling::kLargest) choices["strategy"].push_back("block");
  if (is_mx || is_nv) {
    choices["strategy"] = Config::array({is_mx ? "group" : "tensor_group"});
    choices["group_size"] = Config::array({is_mx ? 32 : 16});
    choices["scale_dtype"] = Config::array({is_mx ? "torch.uint8" : "torch.float8_e4m3fn"});
  } else {
    choices["group_size"] = Config::array({field(weights, "group_size")});
  }
  // The observer, and an `actorder` that leaves the columns in order, record only how a
  // checkpoint's codes were once chosen.
  check_keys(weights,
             {"num_bits", "type", "symmetric", "block_structure", "zp_dtype", "observer",
              "observer_kwargs"},
             choices, within);
  if (is_mx && !is_set(field(weights, "scale_dtype")))
    refuse_key(within + "scale_dtype", {}, R"(use "torch.uint8")");

  const bool has_groups = weights["strategy"] != "channel" && weights["strategy"] != "block";
  const Config& size = field(weights, "group_size");
  if (has_groups != (size.is_number_integer() && size > 0 && size <= 1 << 20))
    refuse_key(within + "group_size", size, "groups need a size, and only groups have one");
  if (has_groups) format.width = size;
  if (weights["strategy"] == "block")
    read_block(field(weights, "block_structure"), within + "block_structure", format);
  if (format.is_packed && format.width % 8 != 0)
    refuse_key(within + (has_groups ? "group_size" : "block_structure"), format.width,
               "packed codes need a multiple of 8");
  return {concat("group ", quote(name)), Scheme::Naming::kCompressed, format, has_groups};
}

/// The target for every layer within `module`, under any prefix.
std::string all_within(const std::string& module) {
  std::string target = "re:.*";
  for (const char letter : module.substr(module.find('.') + 1) + ".")
    target += letter == '.' ? "\\." : std::string(1, letter);
  return target + ".*";
}

class CompressedMethod final : public Method {
 public:
  explicit CompressedMethod(const Config& config) : config_(config) {
    skip_list = "ignore";
    check_keys(config,
               {"quant_method", "config_groups", "format", "ignore", "quantization_status",
                "dequantize", "run_compressed", "use_optimized_inference",
                "global_compression_ratio", "version", "kv_cache_scheme"},
               {});
    note_activations("kv_cache_scheme", field(config, "kv_cache_scheme"));
    for (const std::string& target : names_under(config, "ignore")) ignored_.add(target);

    Config groups = field(config, "config_groups");
    if (!groups.is_object()) refuse_key("config_groups", groups);
    bool is_complete = field(config, "quantization_status") == "compressed";
    std::set<std::string> formats;
    for (auto entry = groups.begin(); entry != groups.end(); ++entry) {
      is_complete = add_group(entry.key(), entry.value()) && is_complete;
      if (is_set(field(entry.value(), "weights"))) formats.insert(entry.value()["format"]);
    }
    if (schemes.empty()) refuse_key("config_groups", groups, "none of them quantises weights");
    if (is_complete) return;
    config_["config_groups"] = groups;
    config_["format"] = formats.size() == 1 ? *formats.begin() : "mixed-precision";
    config_["quantization_status"] = "compressed";
  }

  const Scheme* scheme_for(const Layer& layer) const override {
    if (layer.kind == LayerKind::kOther) return nullptr;
    std::vector<std::string> names = layer.names;
    if (layer.has_experts) {
      for (const std::string& name : layer.names) names.push_back(name + ".0.down_proj");
    }
    // An engine does not count a head as "Linear", so only its name selects it.
    return match(names, layer.kind == LayerKind::kHead        ? ""
                        : layer.kind == LayerKind::kEmbedding ? "Embedding"
                                                              : "Linear");
  }

  Config config(const std::vector<Layer>& left) const override {
    std::set<std::string> more;
    for (const Layer& layer : left) {
      if (layer.kind == LayerKind::kEmbedding) continue;
      for (const std::string& name : layer.names) {
        // Engines ask about the first expert's matrices, each under its own name.
        if (layer.has_experts) {
          if (match({name + ".0.down_proj"}, "Linear") != nullptr) more.insert(all_within(name));
        } else if ((name == layer.names.front() || !name.ends_with("experts")) &&
                   match({name}, "Linear") != nullptr)
          more.insert(name);
      }
    }
    Config config = config_;
    for (const std::string& name : more) config["ignore"].push_back(name);
    return config;
  }

 private:
  /// Fills in what `group` leaves out. Returns whether a loader could have read it as it was.
  bool add_group(const std::string& name, Config& group) {
    bool is_complete = group.is_object();
    if (group.is_array()) {
      Config targets = std::exchange(group, preset_group(name));
      if (group.is_null()) refuse_key("preset", name);
      group["targets"] = std::move(targets);
    }
    if (!group.is_object()) refuse_key(name, group);
    check_keys(group, {"targets", "weights", "input_activations", "output_activations", "format"},
               {}, name + ".");
    for (const char* key : {"input_activations", "output_activations"})
      note_activations(concat(name, ".", key), field(group, key));
    std::optional<size_t> scheme;
    if (const Config weights = field(group, "weights"); is_set(weights)) {
      if (!weights.is_object()) refuse_key(name + ".weights", weights);
      group["weights"] = with_defaults(weights);
      if (!is_set(field(group, "format"))) group["format"] = field(config_, "format");
      const Config format = group["format"];
      if (format.is_null() || format == "dense" || format == "fakequant" ||
          format == "mixed-precision") {
        group["format"] = usual_format(group);
        is_complete = false;
      }
      scheme = schemes.size();
      schemes.push_back(scheme_of(name, group["weights"], group["format"]));
      if (schemes.back().format.scaling == Scaling::kUnderGlobal)
        calibrated = concat(name, ".weights");
    }
    for (const std::string& target : names_under(group, "targets")) {
      targets_.add(target);
      by_target_[target] = scheme;
    }
    return is_complete;
  }

  void note_activations(const std::string& key, const Config& activations) {
    if (is_set(activations) && field(activations, "dynamic") != true) calibrated = key;
  }

  const Scheme* match(const std::vector<std::string>& names, const std::string& kind) const {
    const auto is_ignored = [&](const std::string& name) {
      return ignored_.by_name(name).has_value();
    };
    if (ignored_.has_class(kind) || std::ranges::any_of(names, is_ignored)) return nullptr;
    std::optional<std::string> target;
    for (const std::string& name : names) {
      if (!target) target = targets_.by_name(name);
    }
    const auto found = by_target_.find(target.value_or(kind));
    return found != by_target_.end() && found->second ? &schemes[*found->second] : nullptr;
  }

  Config config_;
  Targets ignored_;
  Targets targets_;
  std::map<std::string, std::optional<size_t>> by_target_;  ///< Indexes into `schemes`.
};

}  // namespace

std::unique_ptr<Method> compressed_method(const Config& config) {
  return std::make_unique<CompressedMethod>(config);
}

}  // namespace weightpulse
