#include "control/messages.h"

#include "base/error.h"
#include "base/text.h"

namespace weightpulse {
namespace {

using nlohmann::json;

/// Converting a float that is out of range would be undefined.
template <typename T>
T whole_number(const json& value) {
  if (!value.is_number_integer()) throw IoError("a reply has a count that is no whole number");
  return value.get<T>();
}

/// What `value` should have been. Empty if it is of that type.
std::string_view unmet(FieldRule::Type type, const json& value) {
  const auto is_text = [](const json& each) {
    return each.is_string() && !each.get_ref<const std::string&>().empty();
  };
  switch (type) {
    case FieldRule::kText: return is_text(value) ? "" : "text that is not empty";
    case FieldRule::kTexts:
      return is_text(value) || (value.is_array() && std::ranges::all_of(value, is_text))
                 ? ""
                 : "text that is not empty, or a list of it";
    case FieldRule::kFlag: return value.is_boolean() ? "" : "true or false";
    case FieldRule::kCount:
      return value.is_number_unsigned() ? "" : "a whole number, and not negative";
    case FieldRule::kInteger: return value.is_number_integer() ? "" : "a whole number";
    case FieldRule::kNumber:
      return value.is_number() && value >= 0 ? "" : "a number, and not negative";
    case FieldRule::kObject: return value.is_object() ? "" : "an object";
  }
  return "";
}

}  // namespace

json parse_object(std::string_view text, std::string_view what) {
  if (is_nested_too_deeply(text)) throw InvalidArgument(concat(what, " is nested too deeply"));
  std::set<std::string> names;
  const auto keep = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth == 1 && event == json::parse_event_t::key && !names.insert(parsed).second)
      throw InvalidArgument(concat(what, " has ", quote(parsed.get<std::string>()), " twice"));
    return true;
  };
  json parsed;
  try {
    parsed = json::parse(text, keep);
  } catch (const json::parse_error& error) {
    // The library's message would quote the text, which may hold a password.
    throw InvalidArgument(concat(what, " is no JSON, from byte ", error.byte, " on"));
  } catch (const json::exception&) {
    throw InvalidArgument(concat(what, " has a number that is too large"));
  }
  if (!parsed.is_object()) throw InvalidArgument(concat(what, " must be a JSON object"));
  std::erase_if(parsed.get_ref<json::object_t&>(),
                [](const auto& field) { return field.second.is_null(); });
  return parsed;
}

std::string text_of(const json& message) {
  return message.dump(-1, ' ', false, json::error_handler_t::replace);
}

void check_fields(const json& object, std::span<const FieldRule> rules, std::string_view what) {
  for (const auto& [name, value] : object.items()) {
    const auto rule = std::ranges::find(rules, name, &FieldRule::name);
    if (rule == rules.end()) {
      std::string known;
      for (const FieldRule& each : rules) known += concat(known.empty() ? "" : ", ", each.name);
      throw InvalidArgument(
          concat(what, " has the unknown field ", quote(name), "; it takes ", known));
    }
    if (const std::string_view wanted = unmet(rule->type, value); !wanted.empty())
      throw InvalidArgument(concat(quote(name), " in ", what, " must be ", wanted));
  }
}

json json_of(const VersionSelector& version) {
  json out = json::object();
  if (version.tag) out["tag"] = *version.tag;
  if (version.step) out["step"] = *version.step;
  if (version.sequence) out["sequence"] = *version.sequence;
  return out;
}

VersionSelector selector_in(const json& object) {
  VersionSelector version;
  if (object.contains("tag")) version.tag = object["tag"].get<std::string>();
  if (object.contains("step")) version.step = object["step"].get<int64_t>();
  if (object.contains("sequence")) version.sequence = object["sequence"].get<uint64_t>();
  version.check();
  return version;
}

json json_of(const Error& error) {
  return {{"kind", to_string(error.kind())}, {"error", error.what()}};
}

void throw_any_error(const json& reply, std::string_view prefix) {
  if (!reply.contains("kind")) return;
  const std::string message = concat(prefix, printable(reply.at("error").get<std::string>()));
  for (auto kind = ErrorKind::kInvalidArgument; kind < ErrorKind::kCancelled;
       kind = static_cast<ErrorKind>(static_cast<int>(kind) + 1)) {
    if (to_string(kind) == reply["kind"].get<std::string>()) throw_error(kind, message);
  }
  throw IoError(message);
}

json json_of(const Version& version) {
  return {{"sequence", version.sequence},
          {"digest", version.digest.hex()},
          {"step", version.step},
          {"time", version.time},
          {"epoch", version.epoch},
          {"metadata", version.metadata.empty() ? json() : json::parse(version.metadata)}};
}

json json_of(const ServerUpdate& update) {
  const auto& [synced, pause, was_complete, proof] = update;
  return {{"info",
           {{"version", json_of(synced.version)},
            {"bytes", synced.bytes},
            {"patches", synced.patches},
            {"from_anchor", synced.from_anchor},
            {"repaired", synced.repaired},
            {"download_seconds", synced.download.count()},
            {"prepare_seconds", synced.prepare.count()}}},
          {"pause_seconds", pause.count()},
          {"was_complete", was_complete},
          {"proof",
           {{"proved", proof.proved},
            {"reloaded", proof.reloaded},
            {"unused", proof.unused},
            {"frozen", proof.frozen}}}};
}

Synced synced_in(const json& info) {
  const json& given = info.at("version");
  Version version = {whole_number<uint64_t>(given.at("sequence")),
                     {},
                     whole_number<int64_t>(given.at("step")),
                     given.at("time")};
  version.epoch = whole_number<uint64_t>(given.at("epoch"));
  if (!given.at("metadata").is_null()) version.metadata = given["metadata"].dump();
  Bytes digest = from_hex(given.at("digest").get<std::string>()).value_or(Bytes());
  digest.resize(version.digest.bytes.size());
  std::ranges::copy(digest, version.digest.bytes.begin());
  return {version,
          whole_number<uint64_t>(info.at("bytes")),
          whole_number<uint64_t>(info.at("patches")),
          info.at("from_anchor"),
          info.at("repaired"),
          Seconds(info.at("download_seconds").get<double>()),
          Seconds(info.at("prepare_seconds").get<double>())};
}

Proof proof_in(const json& proof) {
  return {proof.at("proved"), proof.at("reloaded"), proof.at("unused"), proof.at("frozen")};
}

ServerUpdate update_in(const json& reply) {
  ServerUpdate update = {synced_in(reply.at("info")),
                         Seconds(reply.at("pause_seconds").get<double>()), reply.at("was_complete"),
                         proof_in(reply.at("proof"))};
  update.synced.pause = update.pause;
  return update;
}

}  // namespace weightpulse
