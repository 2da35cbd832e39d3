#include "bindings.h"

namespace weightpulse::python {
namespace {

ProfileOptions profile_options_of(const nb::dict& options) {
  return {cast_of(options),
          field<unsigned>(options, "max_gap"),
          field<double>(options, "learning_rate"),
          Seconds(field<double>(options, "step_time")),
          field<double>(options, "utilisation"),
          execution_of(options)};
}

}  // namespace

void bind_profile(nb::module_& module) {
  nb::class_<Profile>(module, "Profile")
      .def("text", &to_text)
      .def("json", [](const Profile& self) { return to_json(self); })
      .def("write_html", &write_html);

  nb::class_<Profiler>(module, "Profiler")
      .def("__init__",
           [](Profiler* self, const nb::dict& options) {
             new (self) Profiler(profile_options_of(options));
           })
      .def(
          "add",
          [](Profiler& self, const Tensors& weights, const std::string& label,
             std::optional<double> density) {
            run_released([&] { self.add(read_only(weights_of(weights)), label, density); });
          },
          nb::arg("weights"), nb::arg("label"), nb::arg("density").none())
      .def("profile",
           [](const Profiler& self) { return released([&] { return self.profile(); }); });

  module.def("profile",
             [](const std::vector<std::filesystem::path>& paths, const nb::dict& options) {
               const ProfileOptions parsed = profile_options_of(options);
               return released([&] { return profile(paths, parsed); });
             });
  module.def("profile_stream", [](const StoreHandle& handle, const nb::dict& options) {
    const ProfileOptions parsed = profile_options_of(options);
    const StreamOptions stream = stream_options_of(options);
    return released([&] { return profile(handle.store, parsed, stream); });
  });
}

}  // namespace weightpulse::python
