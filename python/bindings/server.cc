#include "bindings.h"

namespace weightpulse::python {

void bind_server(nb::module_& module) {
  using Handle = Closable<Server>;
  nb::class_<Handle>(module, "Server")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, const ServerOptions& options) {
             new (self) Handle(
                 without_gil([&] { return std::make_unique<Server>(handle.store, options); }));
           })
      .def("url", [](const Handle& self) { return self.get()->url(); })
      .def("close", &Handle::close);
}

}  // namespace weightpulse::python
