#include "stream/subscribe/hooks.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/process.h"
#include "base/text.h"
#include "store/http/client.h"
#include "store/http/url.h"

namespace weightpulse {
namespace {

using nlohmann::json;

// An engine can take minutes to reload a large model.
constexpr Seconds kHookTimeout{1800};
constexpr Seconds kConnectTimeout{5};
constexpr std::string_view kDefaultBody =
    R"({"model_path": "{dir}", "step": {step}, "sequence": {sequence}, "digest": "{digest}"})";

/// Replaces each {name}, in one pass so that a value is never taken for a name.
std::string fill_in(std::string_view text,
                    const std::map<std::string, std::string, std::less<>>& values) {
  std::string out;
  while (!text.empty()) {
    const size_t length = text.starts_with('{') ? text.find('}') + 1 : 0;
    const auto value = values.find(text.substr(0, length));
    out += value != values.end() ? std::string_view(value->second) : text.substr(0, 1);
    text.remove_prefix(value != values.end() ? length : 1);
  }
  return out;
}

void post(const Hooks& hooks, const std::string& folder, const Version& version) {
  const std::string quoted = json(folder).dump(-1, ' ', false, json::error_handler_t::replace);
  const std::string body =
      fill_in(hooks.post_body.empty() ? kDefaultBody : std::string_view(hooks.post_body),
              {{"{dir}", quoted.substr(1, quoted.size() - 2)},
               {"{step}", concat(version.step)},
               {"{sequence}", concat(version.sequence)},
               {"{digest}", version.digest.hex()}});
  const HttpRequest request = {"POST",         hooks.post_url,      json_headers(hooks.post_key),
                               as_bytes(body), {.length = 1 << 20}, kHookTimeout};
  HttpResponse reply;
  try {
    reply = HttpClient({.timeout = kConnectTimeout}).send(request, {.once = true});
  } catch (const StoreError& error) {
    throw IoError(error.what());
  }
  const json result = json::parse(reply.body, nullptr, false);
  const std::array<json, 5> refusals = {false, 0, nullptr, "false", "False"};
  if (!is_success(reply) ||
      (result.contains("success") && std::ranges::count(refusals, result["success"]) != 0)) {
    throw IoError(concat("POST ", public_part(hooks.post_url), " answered ", reply.status, " ",
                         quote(as_text(reply.body).substr(0, 200))));
  }
}

std::string full_path(const fs::path& path) {
  return fs::absolute(local_path(path)).lexically_normal();
}

}  // namespace

void run_hook_before(const Hooks& hooks, const fs::path& folder) {
  if (hooks.before_command.empty()) return;
  run_shell(hooks.before_command, "the command before the write",
            {{"WEIGHTPULSE_DIR", full_path(folder)}}, false, kHookTimeout);
}

void run_hooks(const Hooks& hooks, const std::filesystem::path& folder, const Version& version) {
  const std::string path = full_path(folder);
  if (!hooks.command.empty()) {
    run_shell(hooks.command, "the command",
              {{"WEIGHTPULSE_DIR", path},
               {"WEIGHTPULSE_STEP", concat(version.step)},
               {"WEIGHTPULSE_SEQUENCE", concat(version.sequence)},
               {"WEIGHTPULSE_DIGEST", version.digest.hex()}},
              false, kHookTimeout);
  }
  if (!hooks.post_url.empty()) post(hooks, path, version);
}

}  // namespace weightpulse
