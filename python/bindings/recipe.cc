#include "bindings.h"

namespace weightpulse::python {

ModelDescription description_of(const nb::object& given) {
  using Names = std::vector<std::string>;
  ModelDescription model = {.keep = nb::cast<Names>(given.attr("keep")),
                            .views = nb::cast<std::string>(given.attr("views")),
                            .buffers = nb::cast<Names>(given.attr("buffers"))};
  for (const auto& [path, content] : nb::cast<nb::dict>(given.attr("files"))) {
    const ByteView bytes = view_of(nb::cast<nb::bytes>(content));
    model.files[nb::cast<std::string>(path)].assign(bytes.begin(), bytes.end());
  }
  for (const auto& [matrix, layer] : nb::cast<nb::dict>(given.attr("layers"))) {
    const auto [kind, name, is_tied] = nb::cast<std::tuple<LayerKind, std::string, bool>>(layer);
    model.layers[nb::cast<std::string>(matrix)] = {kind, name, is_tied};
  }
  return model;
}

void bind_recipe(nb::module_& module) {
  nb::enum_<LayerKind>(module, "LayerKind")
      .value("LINEAR", LayerKind::kLinear)
      .value("HEAD", LayerKind::kHead)
      .value("EMBEDDING", LayerKind::kEmbedding)
      .value("OTHER", LayerKind::kOther);
  nb::class_<Recipe>(module, "Recipe")
      .def_static("open", &Recipe::open, nb::call_guard<nb::gil_scoped_release>())
      .def_static("parse", &Recipe::parse)
      .def("cast_for", &Internal::cast_for)
      .def("folder",
           [](const Recipe& self) {
             const Path& folder = Internal::rollout_folder(self);
             return folder.empty() ? std::nullopt : std::optional(folder);
           })
      .def("names", [](const Recipe& self) {
        std::vector<std::string> names;
        for (const TensorInfo& tensor : Internal::rollout_tensors(self))
          names.push_back(tensor.name);
        return names;
      });
}

}  // namespace weightpulse::python
