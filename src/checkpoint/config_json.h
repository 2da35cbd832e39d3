#pragma once

#include <nlohmann/json.hpp>

#include "checkpoint/side_files.h"

// Config files as Python reads and writes them, which allows Infinity and NaN.
namespace weightpulse {

using Config = nlohmann::ordered_json;

/// Throws InvalidArgument, naming `label`, unless `text` is JSON in UTF-8 or UTF-16.
Config parse_config(ByteView text, std::string_view label);
Bytes dump_config(const Config& config);

/// Null if `files` lack the file, or if it is not a JSON object.
Config config_of(const SideFiles& files, const char* name);
/// The value under `key`, or null. `config` need not be an object.
const Config& field(const Config& config, std::string_view key);
/// The part of a model's config that describes its language model.
const Config& text_config(const Config& config);
/// Null if the model's config has no `quantization_config`.
const Config& quantization_config(const Config& config);

}  // namespace weightpulse
