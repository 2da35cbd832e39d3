#pragma once

#include <weightpulse/weightpulse.h>

#include <nlohmann/json.hpp>

#include "console.h"

/// How results that several commands share look, as JSON and as text.
namespace weightpulse::cli {

Json json_of(const Patch& patch);
Json json_of(const Version& version);
Json json_of(const Synced& synced);
Json json_of(const Link& link);
Json json_of(const StreamInfo& stream);

/// Such as "30.9 kB, 230.1x smaller than dense; 35648 of 3557632 elements changed (1.00%)".
std::string text_of_size(uint64_t bytes, uint64_t dense_bytes, uint64_t changed, uint64_t elements,
                         bool is_anchor);
std::string text_of(const Patch& patch);
std::string text_of(const Version& version);
std::string text_of(const Synced& synced);
std::string text_of(const Link& link);

/// Reports a patch or anchor that was just written.
void report_written(Console& console, const Patch& patch, const std::string& path);

}  // namespace weightpulse::cli
