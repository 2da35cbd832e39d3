// The methods "fp8" and "mxfp4", which each have one format and a list of layers to leave.
#include <set>

#include "recipe/method.h"
#include "recipe/patterns.h"

namespace weightpulse {
namespace {

using kernels::Number;
using kernels::Scaling;

constexpr std::array kSkipLists = {"modules_to_not_convert", "ignored_layers"};

/// transformers reads each entry as a name's ending, or as a pattern for its first whole words.
class SkipList {
 public:
  explicit SkipList(const Config& config) {
    for (const char* key : kSkipLists) {
      if (!field(config, key).is_null()) keys.emplace_back(key);
      for (const std::string& entry : names_under(config, key)) {
        if (!known_.insert(entry).second) continue;
        entries.push_back(entry);
        if (entry.find_first_of(R"(*+?|^$\()[]{})") != std::string::npos)
          patterns_.emplace_back(entry, entry.ends_with('.') ? "" : R"((?:$|\.))");
      }
    }
  }

  bool has(const Layer& layer) const {
    return std::ranges::any_of(layer.names, [&](const std::string& name) { return has(name); });
  }

  std::vector<std::string> keys;  ///< Those of kSkipLists that the config has.
  std::vector<std::string> entries;

 private:
  bool has(const std::string& name) const {
    const std::string_view view = name;
    for (size_t at = 0; at < view.size(); ++at) {
      if (known_.contains(view.substr(at))) return true;
      if (view[at] == '.' &&
          (known_.contains(view.substr(0, at)) || known_.contains(view.substr(0, at + 1))))
        return true;
    }
    return std::ranges::any_of(patterns_, [&](const Pattern& each) { return each.matches(name); });
  }

  std::set<std::string, std::less<>> known_;
  std::vector<Pattern> patterns_;
};

class Fp8Method final : public Method {
 public:
  explicit Fp8Method(const Config& config) : config_(config), skipped_(config) {
    check_keys(config,
               {"quant_method", "weight_block_size", "dequantize", kSkipLists[0], kSkipLists[1]},
               {{"activation_scheme", Config::array({"dynamic", "static"})},
                {"expert_dtype", Config::array({"fp8"})},
                {"fmt", Config::array({"e4m3", "e4m3fn", "float8_e4m3fn"})},
                {"scale_fmt", Config::array({"float", "ue8m0"})}});
    // vLLM would take a missing size for one scale to a tensor.
    if (!config.contains("weight_block_size")) config_["weight_block_size"] = {128, 128};
    if (field(config, "activation_scheme") == "static") {
      calibrated = "activation_scheme";
    } else {
      config_["activation_scheme"] = "dynamic";
    }
    kernels::Format format = {Number::kE4M3, field(config, "scale_fmt") == "ue8m0"
                                                 ? Scaling::kSettledPower
                                                 : Scaling::kLargestInF32};
    read_block(config_["weight_block_size"], "weight_block_size", format);
    schemes = {{"block FP8", Scheme::Naming::kScaleInverse, format}};
    skip_list = skipped_.keys.empty() ? kSkipLists[0] : skipped_.keys.front();
  }

  const Scheme* scheme_for(const Layer& layer) const override {
    const bool is_taken =
        layer.kind == LayerKind::kLinear || layer.kind == LayerKind::kFusedExperts;
    return is_taken && !skipped_.has(layer) ? &schemes.front() : nullptr;
  }

  /// vLLM knows only whole names. transformers spares the head only if there is no list.
  Config config(const std::vector<Layer>& left) const override {
    std::set<std::string> names;
    bool needs_list = !skipped_.keys.empty();
    for (const Layer& layer : left) {
      if (layer.kind == LayerKind::kEmbedding) continue;
      names.insert(layer.names.begin(), layer.names.end());
      needs_list = needs_list || layer.kind != LayerKind::kHead;
    }
    Config config = config_;
    if (!needs_list) return config;
    std::vector<std::string> listed = skipped_.entries;
    for (const std::string& entry : skipped_.entries) names.erase(entry);
    listed.insert(listed.end(), names.begin(), names.end());
    config[skip_list] = listed;
    for (const std::string& key : skipped_.keys) config[key] = listed;
    return config;
  }

 private:
  Config config_;
  SkipList skipped_;
};

/// gpt-oss's format. Loaders apply it to fused experts and to nothing else.
class Mxfp4Method final : public Method {
 public:
  explicit Mxfp4Method(const Config& config) : config_(config), skipped_(config) {
    check_keys(config, {"quant_method", "dequantize", kSkipLists[0]}, {});
    const kernels::Format format = {Number::kE2M1, Scaling::kPowerAbove, 4, true, 1, 32};
    schemes = {{"MXFP4 for fused experts", Scheme::Naming::kBlocks, format, true}};
    skip_list = kSkipLists[0];
  }

  const Scheme* scheme_for(const Layer& layer) const override {
    const bool is_taken = layer.kind == LayerKind::kFusedExperts && !skipped_.has(layer);
    return is_taken ? &schemes.front() : nullptr;
  }

  Config config(const std::vector<Layer>& /*left*/) const override { return config_; }

 private:
  Config config_;
  SkipList skipped_;
};

}  // namespace

std::unique_ptr<Method> fp8_method(const Config& config) {
  return std::make_unique<Fp8Method>(config);
}

std::unique_ptr<Method> mxfp4_method(const Config& config) {
  return std::make_unique<Mxfp4Method>(config);
}

}  // namespace weightpulse
