#include <weightpulse/internal/updater.h>

#include "bindings.h"

namespace weightpulse::python {
namespace {

/// Empty bytes give no digest.
std::optional<Digest> digest_from(const nb::bytes& bytes) {
  Digest digest;
  if (bytes.size() == 0) return std::nullopt;
  if (bytes.size() != digest.bytes.size()) throw InvalidArgument("a digest has 32 bytes");
  std::ranges::copy(view_of(bytes), digest.bytes.begin());
  return digest;
}

nb::dict update_dict(const ServerUpdate& done) {
  return dict_of("info", to_dict(done.synced), "pause", done.pause.count(), "was_complete",
                 done.was_complete, "proof", to_dict(done.proof));
}

/// `host` has the attributes `settings` and `name`, and a method for each callback.
UpdaterOptions options_of(nb::object given) {
  const auto host = shared_object(std::move(given));
  return {nb::cast<std::string>(host->attr("settings")), nb::cast<std::string>(host->attr("name")),
          [host](const std::string& method, const std::string& request) {
            std::string replies;
            run_python([&] {
              replies = nb::cast<std::string>(host->attr("ask_and_wait")(method, request));
            });
            return replies;
          },
          [host](ErrorKind kind, const std::string& message) {
            run_python([&] { host->attr("give_up")(static_cast<int>(kind), printable(message)); });
          },
          [host](const std::string& message) {
            run_python([&] { host->attr("warn")(printable(message)); });
          }};
}

/// Binds a method that runs without the GIL, which the updater's threads may need meanwhile.
template <typename... Arguments>
auto unlocked(auto method) {
  return [method](const Closable<Updater>& self, Arguments... arguments) {
    const std::shared_ptr<Updater> updater = self.get();
    return without_gil([&] { return std::invoke(method, *updater, arguments...); });
  };
}

}  // namespace

void bind_control(nb::module_& module) {
  nb::class_<EngineClient>(module, "EngineClient")
      .def(nb::init<const std::string&, const EngineClientOptions&>())
      .def(
          "update",
          [](EngineClient& self, const VersionSelector& version, bool complete,
             const nb::bytes& bytes) {
            const std::optional<Digest> digest = digest_from(bytes);
            return update_dict(without_gil([&] { return self.update(version, complete, digest); }));
          })
      .def(
          "follow",
          [](EngineClient& self, const std::optional<std::string>& tag) {
            return update_dict(without_gil([&] { return self.follow(tag); }));
          },
          nb::arg("tag").none())
      .def("aim", [](EngineClient& self, const VersionSelector& version, bool follow) {
        run_without_gil([&] { self.aim(version, follow); });
      });

  module.def("check_server_settings", &check_server_settings);
  module.def("subscriber_settings", &subscriber_settings);
  nb::class_<Closable<Updater>>(module, "Updater")
      .def("__init__",
           [](Closable<Updater>* self, nb::object host) {
             new (self) Closable<Updater>(std::make_unique<Updater>(options_of(std::move(host))));
           })
      .def("aim", unlocked<const std::string&>(&Updater::aim))
      .def("outcome", unlocked<uint64_t>(&Updater::outcome))
      .def("is_ready", unlocked(&Updater::is_ready))
      .def("status", unlocked(&Updater::status))
      .def("metrics", unlocked(&Updater::metrics))
      .def("close", &Closable<Updater>::close);
}

}  // namespace weightpulse::python
