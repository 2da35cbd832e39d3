#include "control/routes.h"

#include "base/text.h"
#include "store/http/url.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr Seconds kServerConnectTimeout{5};

class VllmRoutes final : public EngineRoutes {
 public:
  explicit VllmRoutes(JsonServer& server) : server_(server) {}

  std::string weight_version() override { return server_.call("weight_info").at("weight_version"); }

  void set_weight_version(const std::string& version) override {
    server_.call("update_weight_version", {{"new_version", version}});
  }

  json ask_workers(const std::string& method, const json& worker_request) override {
    return server_
        .call("collective_rpc",
              {{"method", "weightpulse_" + method}, {"args", json::array({worker_request.dump()})}})
        .at("results");
  }

  /// Calling a method that the workers lack makes them raise. With several workers, vLLM's replies
  /// then stay out of step with its calls for good, so the server's config is checked first.
  void check_adapter() override {
    const json config = server_.call("server_info?config_format=json").at("vllm_config");
    const json& transfer = config.at("weight_transfer_config");
    if (config.at("parallel_config").at("worker_extension_cls") != "" ||
        (transfer.is_object() && transfer.at("backend") == "weightpulse"))
      return;
    throw InvalidArgument(concat(server_.name(), " has no weightpulse adapter; start it with ",
                                 "--worker-extension-cls weightpulse.vllm.WorkerExtension"));
  }

  void check(const json& replies) override {
    const json& first = replies.front();
    // vLLM cannot restart a request whose images are being encoded, so the pause of a multimodal
    // model waits for running requests to end.
    mode_ = first.at("is_multimodal") ? "wait" : "keep";
    if (!first.at("has_own_servers") &&
        replies.size() < server_.call("get_world_size").at("world_size")) {
      throw InvalidArgument(concat(server_.name(), " hides the replies of some data-parallel ",
                                   "ranks; if VLLM_PLUGINS is set, add weightpulse to it"));
    }
  }

  /// vLLM's pause clears the prefix, encoder and external caches, and lets a reload borrow their
  /// memory.
  void pause(const std::function<void()>& work) override {
    server_.call("pause?clear_cache=true&mode=" + mode_, json::object());
    work();
  }

  /// Unlike vLLM's "resume" route, "wake_up" leaves a server paused while its KV cache sleeps.
  void resume() override { server_.call("wake_up?tags=scheduling", json::object()); }

 private:
  JsonServer& server_;
  std::string mode_ = "keep";
};

class SglangRoutes final : public EngineRoutes {
 public:
  explicit SglangRoutes(JsonServer& server) : server_(server) {}

  std::string weight_version() override { return server_.call("model_info").at("weight_version"); }

  void set_weight_version(const std::string& version) override {
    server_.call("update_weight_version",
                 {{"new_version", version}, {"abort_all_requests", false}});
  }

  /// "get_weights_by_name" is the only route that reaches every scheduler without waiting for
  /// running requests to end. It returns a list of numbers, so the adapter sends its JSON reply as
  /// one number for each byte.
  json ask_workers(const std::string& method, const json& worker_request) override {
    json answers;
    try {
      answers =
          server_.call("get_weights_by_name",
                       {{"name", concat("weightpulse_", method, ":", worker_request.dump())}});
    } catch (const IoError& error) {
      if (std::string_view(error.what()).find("by name failed") == std::string_view::npos) throw;
      throw InvalidArgument(concat(server_.name(), " has no weightpulse adapter; start it with ",
                                   "WEIGHTPULSE_WORKER set, to {} at the least"));
    }
    if (!answers.at(0).is_array()) answers = json::array({answers});
    json replies = json::array();
    for (const json& answer : answers) replies.push_back(json::parse(answer.get<Bytes>()));
    return replies;
  }

  void check(const json& replies) override {
    has_storage_ = replies.front().at("has_external_cache");
    stays_paused_ = replies.front().at("stays_paused");
  }

  void pause(const std::function<void()>& work) override {
    server_.call("pause_generation", {{"mode", "retract"}});
    // Given a timeout, "flush_cache" would wait for the retracted requests to end, so it gets none.
    server_.call("flush_cache", json::object());
    if (has_storage_) server_.call("hicache/storage-backend/clear", json::object());
    work();
  }

  void resume() override {
    if (!stays_paused_) server_.call("continue_generation", {{"torch_empty_cache", false}});
  }

 private:
  JsonServer& server_;
  bool has_storage_ = false;
  /// Whether the server's owner had paused the server and released its KV cache.
  bool stays_paused_ = false;
};

class WorkerRoutes final : public EngineRoutes {
 public:
  explicit WorkerRoutes(Internal::AskWorker ask) : ask_(std::move(ask)) {}

  std::string weight_version() override { return ""; }
  void set_weight_version(const std::string& /*version*/) override {}
  json ask_workers(const std::string& method, const json& worker_request) override {
    return json::array({json::parse(ask_(method, worker_request.dump()))});
  }
  void pause(const std::function<void()>& work) override { work(); }
  void resume() override {}

 private:
  Internal::AskWorker ask_;
};

}  // namespace

std::unique_ptr<EngineRoutes> EngineRoutes::in_worker(const Internal::AskWorker& ask) {
  return std::make_unique<WorkerRoutes>(ask);
}

JsonServer::JsonServer(const std::string& address, const EngineClientOptions& options)
    : address_(address.substr(0, address.find_last_not_of('/') + 1)),
      name_(public_part(address_)),
      headers_(json_headers(options.api_key)),
      timeout_(options.timeout),
      http_({.timeout = kServerConnectTimeout}) {
  if (!address_.starts_with("http://") && !address_.starts_with("https://"))
    throw InvalidArgument(
        concat("a server's address starts with http:// or https://, unlike ", quote(name_)));
}

std::optional<json> JsonServer::try_call(const std::string& route, const json& body) {
  const std::string text = body.is_null() ? "" : body.dump();
  HttpRequest request = {body.is_null() ? "GET" : "POST", concat(address_, "/", route), headers_,
                         as_bytes(text)};
  request.wait = timeout_;
  if (!body.is_null()) request.range.length = 256 << 20;
  HttpResponse reply;
  try {
    reply = http_.send(request, {.once = true});
  } catch (const StoreError& error) {
    throw IoError(error.what());
  }
  if (reply.status == 404) return std::nullopt;
  if (reply.status == 401 || reply.status == 403)
    throw IoError(concat(name_, " answered ", reply.status,
                         "; it needs its API key, which for SGLang is that of --admin-api-key"));
  if (!is_success(reply)) {
    throw IoError(concat(name_, "/", route, " answered ", reply.status, " ",
                         quote(as_text(reply.body).substr(0, 300))));
  }
  return is_nested_too_deeply(as_text(reply.body)) ? json()
                                                   : json::parse(reply.body, nullptr, false);
}

json JsonServer::call(const std::string& route, const json& body) {
  std::optional<json> reply = try_call(route, body);
  if (!reply) throw IoError(concat(name_, "/", route, " answered 404"));
  return std::move(*reply);
}

std::unique_ptr<EngineRoutes> EngineRoutes::of(JsonServer& server) {
  if (server.try_call("weight_info")) return std::make_unique<VllmRoutes>(server);
  if (server.try_call("model_info")) return std::make_unique<SglangRoutes>(server);
  throw IoError(concat(server.name(), " answered 404, so it is neither SGLang nor a vLLM with ",
                       "VLLM_SERVER_DEV_MODE=1"));
}

}  // namespace weightpulse
