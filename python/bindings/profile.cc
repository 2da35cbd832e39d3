#include "bindings.h"

namespace weightpulse::python {

void bind_profile(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def("text", &to_text)
      .def("json", [](const Profile& self) { return to_json(self); })
      .def("write_html", &write_html);

  nb::class_<Profiler>(module, "Profiler")
      .def(nb::init<ProfileOptions>())
      .def(
          "add",
          [](Profiler& self, const Tensors& weights, const std::string& label,
             std::optional<double> density) {
            run_without_gil([&] { self.add(read_only(weights_of(weights)), label, density); });
          },
          nb::arg("weights"), nb::arg("label"), nb::arg("density").none())
      .def("describe",
           [](Profiler& self, const nb::object& given) {
             Internal::describe(self, description_of(given));
           })
      .def("profile",
           [](const Profiler& self) { return without_gil([&] { return self.profile(); }); });

  module.def("profile",
             [](const std::vector<std::filesystem::path>& paths, const ProfileOptions& options) {
               return without_gil([&] { return profile(paths, options); });
             });
  module.def("profile_versions", [](const StoreHandle& handle,
                                    const std::vector<VersionSelector>& versions,
                                    const ProfileOptions& options, const StreamOptions& stream) {
    return without_gil([&] { return profile_versions(handle.store, versions, options, stream); });
  });
  module.def("profile_stream", [](const StoreHandle& handle, const ProfileOptions& options,
                                  const StreamOptions& stream) {
    return without_gil([&] { return profile(handle.store, options, stream); });
  });
}

}  // namespace weightpulse::python
