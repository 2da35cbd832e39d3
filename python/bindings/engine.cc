#include "bindings.h"

namespace weightpulse::python {

void bind_engine(nb::module_& module) {
  nb::class_<EngineUpdate>(module, "EngineUpdate")
      .def("summary",
           [](const EngineUpdate& self) {
             nb::list names;
             for (const TensorInfo& tensor : self.tensors()) names.append(tensor.name);
             return dict_of("info", to_dict(self.info()), "verified", to_string(self.verified()),
                            "is_complete", self.is_complete(), "names", names);
           })
      .def("changes",
           [](const EngineUpdate& self, const std::string& name, bool whole) {
             return to_dict(
                 without_gil([&] { return whole ? self.whole(name) : self.changes(name); }));
           })
      .def("check",
           [](const EngineUpdate& self, const Tensors& tensors) {
             run_without_gil([&] { self.check(read_only(weights_of(tensors)).at(0)); });
           })
      .def("commit", [](const EngineUpdate& self, const std::function<void()>& write) {
        run_without_gil([&] { self.commit(write); });
      });

  nb::class_<EngineSubscriber>(module, "EngineSubscriber")
      .def("__init__",
           [](EngineSubscriber* self, const StoreHandle& handle, const EngineOptions& options) {
             new (self) EngineSubscriber(handle.store, options);
           })
      .def("fetch",
           [](EngineSubscriber& self, double timeout, const VersionSelector& version,
              bool complete) {
             return without_gil([&] { return self.fetch(Seconds(timeout), version, complete); });
           })
      .def(
          "stop_download", [](EngineSubscriber& self) { Internal::stop_download(self); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("version", [](const EngineSubscriber& self) { return to_dict(self.version()); });
}

}  // namespace weightpulse::python
