#include "bindings.h"

namespace weightpulse::python {
namespace {

void bind_patch_class(nb::module_& module) {
  nb::class_<Patch>(module, "Patch")
      .def_static(
          "from_bytes",
          [](const nb::bytes& data) {
            const ByteView view = view_of(data);
            return without_gil([&] { return Patch::from_bytes({view.begin(), view.end()}); });
          })
      .def_static("open",
                  [](const std::filesystem::path& path) {
                    return without_gil([&] { return Patch::open(path); });
                  })
      .def("to_bytes",
           [](const Patch& patch) {
             const size_t size = patch.blob().size();
             nb::bytes out(nullptr, size);
             // A new bytes object may be filled before anybody sees it.
             auto* data = static_cast<uint8_t*>(const_cast<void*>(out.data()));
             run_without_gil([&] { patch.blob().read(0, {data, size}); });
             return out;
           })
      .def("summary", [](const Patch& patch) {
        const std::optional<Digest> base = patch.base();
        return dict_of("codec", to_string(patch.codec()), "base",
                       base ? std::optional(base->hex()) : std::nullopt, "target",
                       patch.target().hex(), "size", patch.blob().size(), "dense_bytes",
                       patch.dense_bytes(), "changed", patch.changed(), "elements",
                       patch.elements());
      });
}

}  // namespace

Placement placement_of(const PlacementTuple& fields) {
  const auto& [name, offset, shape, address, strides, device, tensor_shape] = fields;
  return {
      name,        offset, shape, pointer_to(address), strides, device ? device->device : nullptr,
      tensor_shape};
}

MutableWeights weights_of(const Tensors& tensors) {
  MutableWeights weights;
  weights.reserve(tensors.size());
  for (const auto& [name, dtype, shape, memory, size, device] : tensors) {
    try {
      MutableTensor& tensor = weights.emplace_back(
          MutableTensor{{name, parse_dtype(dtype), shape}, {}, device ? device->device : nullptr});
      if (const uintptr_t* address = std::get_if<uintptr_t>(&memory)) {
        tensor.data = {pointer_to(*address), size};
        continue;
      }
      const auto boxes = std::make_shared<std::vector<Placement>>();
      for (const PlacementTuple& box : std::get<1>(memory)) boxes->push_back(placement_of(box));
      tensor.placements = boxes;
    } catch (const InvalidArgument& error) {
      throw InvalidArgument("tensor \"" + name + "\": " + error.what());
    }
  }
  return weights;
}

nb::dict to_dict(const TensorInfo& tensor) {
  return dict_of("name", tensor.name, "dtype", to_string(tensor.dtype), "shape",
                 nb::tuple(nb::cast(tensor.shape)));
}

nb::dict to_dict(const TensorChanges& changes) {
  nb::dict out = to_dict(changes.info);
  out["values"] = nb::bytearray(changes.values.data(), changes.values.size());
  if (!changes.is_whole)
    out["positions"] =
        nb::bytearray(changes.positions.data(), changes.positions.size() * sizeof(int64_t));
  return out;
}

void bind_patch(nb::module_& module) {
  bind_patch_class(module);
  nb::class_<Update>(module, "Update")
      .def("commit", &Update::commit, nb::call_guard<nb::gil_scoped_release>())
      .def("target", [](const Update& update) { return update.target().hex(); })
      .def("changed_tensors", &Update::changed_tensors)
      .def("changes", [](const Update& self, const std::string& name) {
        return to_dict(without_gil([&] { return self.changes(name); }));
      });
  module.def("framework_dtype",
             [](std::string_view name) { return framework_name(parse_dtype(name)); });

  module.def("scales_by_context",
             [](const Cast& cast,
                const std::vector<std::tuple<std::string, std::string, Numbers>>& tensors) {
               std::vector<TensorInfo> infos;
               infos.reserve(tensors.size());
               for (const auto& [name, dtype, shape] : tensors)
                 infos.push_back({name, parse_dtype(dtype), shape});
               return cast.scales_by_context(infos);
             });

  module.def("diff", [](const Tensors& before, const Tensors& after, const DiffOptions& options) {
    return without_gil(
        [&] { return diff(read_only(weights_of(before)), read_only(weights_of(after)), options); });
  });
  module.def("anchor", [](const Tensors& weights, const DiffOptions& options) {
    return without_gil([&] { return anchor(read_only(weights_of(weights)), options); });
  });
  module.def("prepare", [](const std::vector<Patch>& patches, const Tensors& weights,
                           const Execution& execution) {
    return without_gil([&] { return prepare(patches, weights_of(weights), execution); });
  });
  nb::class_<RunningDigest>(module, "RunningDigest")
      .def(nb::init())
      .def("add",
           [](RunningDigest& self, const Tensors& weights, const Cast& cast) {
             run_without_gil([&] { self.add(read_only(weights_of(weights)), cast); });
           })
      .def("hex", [](const RunningDigest& self) { return self.digest().hex(); });
  module.def("digest", [](const Tensors& weights, const Execution& execution, const Cast& cast) {
    return without_gil(
        [&] { return digest(read_only(weights_of(weights)), execution, cast).hex(); });
  });
  module.def("list_checkpoint", [](const std::filesystem::path& path) {
    const Checkpoint checkpoint = without_gil([&] { return Checkpoint::open(path); });
    std::vector<nb::dict> listed;
    for (const TensorInfo& tensor : checkpoint.tensors()) listed.push_back(to_dict(tensor));
    return listed;
  });
  module.def("digest_checkpoint", [](const std::filesystem::path& path, const Execution& execution,
                                     const Cast& cast) {
    return without_gil([&] { return digest(Checkpoint::open(path), execution, cast).hex(); });
  });
}

}  // namespace weightpulse::python
