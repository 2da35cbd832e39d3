#include "control/server_api.h"

#include "base/text.h"
#include "store/http/url.h"

namespace weightpulse {

using nlohmann::json;

ServerApi::ServerApi(const std::string& address, const EngineClientOptions& options)
    : address_(address.substr(0, address.find_last_not_of('/') + 1)),
      name_(public_part(address_)),
      settings_(parse_object(options.settings, "the text of the settings")),
      headers_(json_headers(options.api_key)),
      timeout_(std::min<Seconds>(options.timeout, std::chrono::hours(24 * 365))),
      http_({.timeout = Seconds(5)}) {
  if (!address_.starts_with("http://") && !address_.starts_with("https://"))
    throw InvalidArgument(
        concat("a server's address starts with http:// or https://, unlike ", quote(name_)));
  if (!(timeout_ > Seconds(0))) throw InvalidArgument("the timeout must be over 0 s");
}

ServerApi::Status ServerApi::status() {
  Status status;
  send({}, [&](const json& reply) {
    status = {reply.at("instance"), reply.at("ready") == true ? "default" : "unproved"};
    if (!reply.at("updates").is_number_unsigned()) throw IoError(name_ + " gave no count");
    status.updates = reply["updates"];
    if (!reply.at("last_update").is_null()) status.last = update_in(reply["last_update"]);
    if (!reply.at("version").is_null())
      status.weight_version = reply["version"].at("sequence").dump();
  });
  return status;
}

void ServerApi::aim(json call) {
  call.update({{"settings", settings_}, {"timeout", 0}});
  send(call, [](const json& reply) { std::ignore = reply.at("ticket"); });
}

ServerUpdate ServerApi::aim_and_wait(json call) {
  call.update({{"settings", settings_}, {"timeout", timeout_.count()}});
  ServerUpdate done;
  send(call, [&](const json& reply) {
    if (reply.contains("ticket"))
      throw IoError(concat(name_, " did not have the version ready in time, and goes on trying"));
    done = update_in(reply);
  });
  return done;
}

void ServerApi::send(const json& body, const std::function<void(const json&)>& read) {
  const std::string text = body.is_null() ? "" : text_of(body);
  HttpRequest request = {body.is_null() ? "GET" : "POST", address_ + "/v1/weightpulse", headers_,
                         as_bytes(text)};
  request.wait = body.is_null() ? Seconds(30) : timeout_;
  if (!body.is_null()) request.range.length = 256 << 20;
  HttpResponse response;
  try {
    response = http_.send(request, {.once = true});
  } catch (const StoreError& error) {
    throw IoError(error.what());
  }
  if (response.status == 404) {
    throw InvalidArgument(concat(name_, " has no weightpulse adapter; start it with ",
                                 "WEIGHTPULSE_WORKER set, and vLLM with VLLM_PLUGINS=weightpulse"));
  }
  if (response.status == 401 || response.status == 403) {
    throw IoError(concat(name_, " answered ", response.status,
                         "; it needs its API key, which for SGLang is any --admin-api-key"));
  }
  const std::string_view reply = as_text(response.body);
  try {
    const json parsed = is_nested_too_deeply(reply) ? json() : json::parse(reply);
    throw_any_error(parsed, name_ + ": ");
    read(parsed);
  } catch (const json::exception&) {
    throw IoError(concat(name_, " answered ", response.status, " ", quote(reply.substr(0, 300))));
  }
}

}  // namespace weightpulse
