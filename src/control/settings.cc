#include "control/settings.h"

#include <weightpulse/internal/updater.h>

#include "base/text.h"
#include "stream/fleet/reporter.h"
#include "stream/format/context.h"
#include "stream/log/tags.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::string_view kVariable = "WEIGHTPULSE_WORKER";
constexpr std::array<FieldRule, 18> kSettings = {{
    // The updater's own.
    {"follow", FieldRule::kFlag},
    {"tag", FieldRule::kText},
    {"step", FieldRule::kInteger},
    {"sequence", FieldRule::kCount},
    {"kv_cache", FieldRule::kText},
    {"name", FieldRule::kText},
    {"any_url", FieldRule::kFlag},
    // Keys and folders, which only the operator may choose.
    {"trust", FieldRule::kTexts},
    {"secret", FieldRule::kText},
    {"host_copy", FieldRule::kText},
    {"downloads", FieldRule::kText},
    {"start_from", FieldRule::kText},
    // With "any_url", a call may choose these.
    {"url", FieldRule::kText},
    {"stream_id", FieldRule::kText},
    {"max_age", FieldRule::kNumber},
    {"frozen", FieldRule::kTexts},
    {"adapter", FieldRule::kText},
    {"threads", FieldRule::kCount},
}};
constexpr auto kUpdaterSettings = std::span(kSettings).first<7>();
constexpr auto kOpenSettings = std::span(kSettings).last<6>();

}  // namespace

ServerSettings::ServerSettings(const std::string& text) : fields_(parse_object(text, kVariable)) {
  check_fields(fields_, kSettings, kVariable);
  const auto refuse_if = [](bool is_wrong, std::string_view why) {
    if (is_wrong) throw InvalidArgument(concat(kVariable, " ", why));
  };
  const VersionSelector version = selector_in(fields_);
  if (version.tag) tag_key(*version.tag);
  const bool follows = fields_.value("follow", false);
  const bool has_url = fields_.contains("url");
  const std::string kv_cache = fields_.value("kv_cache", "recompute");
  refuse_if((follows || !version.is_newest()) && !has_url, R"(needs the stream's "url")");
  refuse_if(follows && (version.step || version.sequence),
            R"(cannot "follow" a step or a sequence number, which name one version)");
  refuse_if(has_url && fields_.value("any_url", false), R"(has both "url" and "any_url")");
  refuse_if(kv_cache != "keep" && kv_cache != "recompute",
            R"(takes "keep" or "recompute" as "kv_cache")");
  refuse_if(fields_.value("trust", json()) == json::array(), R"(has no key in "trust")");
  refuse_if(!is_worker_name(fields_.value("name", "any")),
            concat(R"(needs plain text of up to )", kMaxWorkerNameBytes, R"( bytes as "name")"));
}

json ServerSettings::grant(const json& asked, bool names_its_weights) const {
  const bool is_open = fields_.value("any_url", false);
  if (!is_open && !fields_.contains("url")) {
    throw TrustError(concat(
        kVariable, R"( has no "url"; add the stream's, or "any_url": true to let calls name it)"));
  }
  const json stated = parse_object(asked.dump(), "the call's settings");
  check_fields(stated, kSettings, "the call's settings");
  json granted = json::object();
  for (const auto& [name, value] : stated.items()) {
    if (fields_.value(name, json()) == value) continue;
    const bool is_unset = !fields_.contains(name);
    if (is_open && is_unset && std::ranges::count(kOpenSettings, name, &FieldRule::name) != 0) {
      granted[name] = value;
    } else if (is_unset && (name == "trust" || name == "secret")) {
      // A forger can match a digest, so protection that a call asks for is never dropped.
      throw TrustError(concat(kVariable, " has no ", quote(name), ", so the server cannot use the ",
                              "one that was asked for; add it there"));
    } else if (!names_its_weights) {
      throw TrustError(concat(kVariable, " has fixed the settings, with another ", quote(name),
                              "; set it there, or leave it out of the call"));
    }
  }
  return granted;
}

json ServerSettings::for_subscriber(const json& granted) const {
  json chosen = fields_;
  for (const FieldRule& rule : kUpdaterSettings) chosen.erase(std::string(rule.name));
  chosen.update(granted);
  if (!chosen.contains("url")) throw InvalidArgument("the call must name the stream's URL");
  chosen["anonymous"] = granted.contains("url");
  return chosen;
}

std::shared_ptr<Store> store_for(const json& settings) {
  return open_store(settings.at("url").get<std::string>(),
                    {.is_anonymous = settings.at("anonymous")});
}

SubscriberOptions options_for(const json& settings) {
  SubscriberOptions options;
  if (settings.contains("max_age")) options.max_age = Seconds(settings["max_age"].get<double>());
  // Iterating over a string gives that string.
  for (const json& key : settings.value("trust", json::array()))
    options.stream.trust.emplace_back(key.get<std::string>());
  options.stream.secret = settings.value("secret", "");
  options.stream.stream_id = settings.value("stream_id", "");
  return options;
}

std::string check_server_settings(const std::string& settings) {
  const ServerSettings parsed(settings);
  const json& fields = parsed.fields();
  const StreamContext reads_the_keys(
      fields.contains("url") ? store_for(parsed.for_subscriber(json::object())) : memory_store(),
      options_for(fields).stream);
  return text_of(fields);
}

std::string subscriber_settings(const std::string& settings, const std::string& asked) {
  const ServerSettings parsed(settings);
  return text_of(
      parsed.for_subscriber(parsed.grant(parse_object(asked, "the call's settings"), false)));
}

}  // namespace weightpulse
