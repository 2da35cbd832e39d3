#pragma once

#include "checkpoint/config_json.h"
#include "recipe/scheme.h"

namespace weightpulse {

/// One kind of `quantization_config`: what it asks for, and for which layers.
class Method {
 public:
  virtual ~Method() = default;

  /// Null if the layer is not quantised.
  virtual const Scheme* scheme_for(const Layer& layer) const = 0;
  /// The `quantization_config` of the result. It names those of the unquantised layers in `left`
  /// that some loader would expect to be quantised.
  virtual Config config(const std::vector<Layer>& left) const = 0;

  std::vector<Scheme> schemes;
  std::string skip_list;  ///< The key that lists the layers to leave.
  /// A key whose scales only calibration can give, so that they must come from a checkpoint.
  std::string calibrated;
};

// These throw InvalidArgument.
std::unique_ptr<Method> fp8_method(const Config& config);
std::unique_ptr<Method> mxfp4_method(const Config& config);
std::unique_ptr<Method> compressed_method(const Config& config);
/// The fields of one of compressed-tensors' named groups. Null if there is no such name.
Config preset_group(const std::string& name);

[[noreturn]] void refuse_key(std::string_view key, const Config& value,
                             std::string_view advice = {});
/// Whether Python would take `value` as true.
bool is_set(const Config& value);
/// Refuses any key that is set, unless it is in `free` or has one of the values that `choices`
/// lists for it. `within` prefixes the key's name in the message.
void check_keys(const Config& config, std::initializer_list<std::string_view> free,
                const Config& choices, const std::string& within = {});
/// The list of names under `key`, which may be absent.
std::vector<std::string> names_under(const Config& config, const std::string& key);
/// Reads a block's rows and columns into `format`.
void read_block(const Config& block, const std::string& key, kernels::Format& format);

}  // namespace weightpulse
