#include "bindings.h"

namespace weightpulse::python {

void bind_server(nb::module_& module) {
  using Handle = Closable<Server>;
  nb::class_<Handle>(module, "Server")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, const nb::dict& options) {
             const ServerOptions parsed = {
                 field<std::string>(options, "host"),
                 field<uint16_t>(options, "port"),
                 field<std::string>(options, "token"),
                 field<unsigned>(options, "connections"),
                 field<std::string>(options, "cache_folder"),
                 field<uint64_t>(options, "cache_bytes"),
                 field<std::function<void(const std::string&)>>(options, "warn")};
             new (self)
                 Handle(released([&] { return std::make_unique<Server>(handle.store, parsed); }));
           })
      .def("url", [](const Handle& self) { return self.get()->url(); })
      .def("close", &Handle::close);
}

}  // namespace weightpulse::python
