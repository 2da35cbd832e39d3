#include "bindings.h"

namespace weightpulse::python {

using Path = std::filesystem::path;

SubscriberOptions subscriber_options_of(const nb::dict& options) {
  const auto max_age = field<std::optional<double>>(options, "max_age");
  return {max_age ? std::optional(Seconds(*max_age)) : std::nullopt, stream_options_of(options)};
}

nb::dict to_dict(const Synced& synced) {
  return dict_of("version", to_dict(synced.version), "bytes", synced.bytes, "patches",
                 synced.patches, "from_anchor", synced.from_anchor, "repaired", synced.repaired);
}

namespace {

void bind_folders(nb::module_& module) {
  module.def("sync", [](const StoreHandle& handle, const Path& folder, const nb::dict& options) {
    const SubscriberOptions parsed = subscriber_options_of(options);
    const auto step = field<std::optional<int64_t>>(options, "step");
    return to_dict(released([&] { return sync(handle.store, folder, parsed, step); }));
  });
  module.def("follow",
             [](const StoreHandle& handle, const Path& folder, const nb::dict& options,
                const std::function<void(nb::dict)>& synced, const std::function<bool()>& stop) {
               const SubscriberOptions parsed = subscriber_options_of(options);
               const Hooks hooks = {field<std::string>(options, "command"),
                                    field<std::string>(options, "post_url"),
                                    field<std::string>(options, "post_body")};
               const auto report = [&](const Synced& result) {
                 const nb::gil_scoped_acquire acquire;
                 synced(to_dict(result));
               };
               run_released([&] { follow(handle.store, folder, parsed, hooks, report); }, stop);
             });
}

}  // namespace

void bind_subscriber(nb::module_& module) {
  bind_folders(module);
  nb::class_<StreamUpdate>(module, "StreamUpdate")
      .def("commit", &StreamUpdate::commit, nb::call_guard<nb::gil_scoped_release>())
      .def("info", [](const StreamUpdate& self) { return to_dict(self.info()); })
      .def("changed_tensors", &StreamUpdate::changed_tensors)
      .def("changes", [](const StreamUpdate& self, const std::string& name) {
        return to_dict(released([&] { return self.changes(name); }));
      });

  nb::class_<Subscriber>(module, "Subscriber")
      .def("__init__",
           [](Subscriber* self, const StoreHandle& handle, const Tensors& weights,
              const nb::dict& options) {
             const SubscriberOptions parsed = subscriber_options_of(options);
             new (self) Subscriber(
                 released([&] { return Subscriber(handle.store, weights_of(weights), parsed); }));
           })
      .def("fetch",
           [](Subscriber& self, double timeout) {
             return released([&] { return self.fetch(Seconds(timeout)); });
           })
      .def(
          "fetch_current",
          [](Subscriber& self, double timeout, std::optional<int64_t> step) {
            return released([&] { return self.fetch_current(Seconds(timeout), step); });
          },
          nb::arg("timeout"), nb::arg("step").none())
      .def("version", [](const Subscriber& self) { return to_dict(self.version()); });
}

}  // namespace weightpulse::python
