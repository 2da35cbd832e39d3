#pragma once

#include <weightpulse/engine_client.h>
#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

namespace weightpulse {

/// Throws InvalidArgument, naming `what`, unless `text` is an object with no field twice. Null
/// fields are left out.
nlohmann::json parse_object(std::string_view text, std::string_view what);
/// Replaces bytes that are not UTF-8, which a message may have from a path.
std::string text_of(const nlohmann::json& message);

struct FieldRule {
  std::string_view name;
  enum Type : uint8_t { kText, kTexts, kFlag, kCount, kInteger, kNumber, kObject } type;
};
/// Throws InvalidArgument for a field of `object` that breaks its rule, or has none.
void check_fields(const nlohmann::json& object, std::span<const FieldRule> rules,
                  std::string_view what);

/// The fields "sequence", "step" and "tag".
nlohmann::json json_of(const VersionSelector& version);
VersionSelector selector_in(const nlohmann::json& object);

nlohmann::json json_of(const Error& error);
/// Throws the error that `reply` holds, if it holds one, with `prefix` before the message.
void throw_any_error(const nlohmann::json& reply, std::string_view prefix = "");

nlohmann::json json_of(const Version& version);
nlohmann::json json_of(const ServerUpdate& update);
/// These three throw nlohmann::json::exception.
Synced synced_in(const nlohmann::json& info);
Proof proof_in(const nlohmann::json& proof);
ServerUpdate update_in(const nlohmann::json& reply);

}  // namespace weightpulse
