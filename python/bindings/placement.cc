#include "bindings.h"

namespace weightpulse::python {
namespace {

class PythonModel final : public PlacedModel {
 public:
  explicit PythonModel(nb::object object) : object_(shared_object(std::move(object))) {}

  Placements place(const std::vector<TensorInfo>& tensors,
                   const std::vector<TensorInfo>& started_from) override {
    Placements found;
    run_python([&] {
      const nb::object given = object_->attr("place")(listed(tensors), listed(started_from));
      const auto names = [&](const char* field) {
        return nb::cast<std::vector<std::string>>(given.attr(field));
      };
      found = {{},
               names("unused"),
               nb::cast<bool>(given.attr("needs_proof")),
               names("transformed"),
               names("rearranged"),
               names("frozen"),
               nb::cast<std::vector<std::vector<std::string>>>(given.attr("layers")),
               nb::cast<bool>(given.attr("was_updated"))};
      for (const nb::handle each : given.attr("boxes"))
        found.boxes.push_back(placement_of(nb::cast<PlacementTuple>(each)));
    });
    return found;
  }

  bool has_moved() override {
    bool moved = false;
    run_python([&] { moved = nb::cast<bool>(object_->attr("has_moved")()); });
    return moved;
  }

  Shadow build(size_t layer, const Read& read) override {
    Shadow shadow;
    run_python([&] {
      const nb::object given = lend(read, "the layer is built", [&](const nb::object& lent) {
        return object_->attr("build")(layer, lent);
      });
      shadow = {read_only(weights_of(nb::cast<Tensors>(given.attr("built").attr("tensors")))),
                {},
                shared_object(given)};
      for (const nb::handle each : given.attr("live"))
        shadow.live.push_back(placement_of(nb::cast<PlacementTuple>(each)));
    });
    return shadow;
  }

  void load(const std::vector<std::string>& names, const Read& read, bool is_complete) override {
    run_python([&] {
      lend(read, "the load has ended",
           [&](const nb::object& lent) { return object_->attr("load")(names, lent, is_complete); });
    });
  }

  void refresh() override {
    run_python([&] { object_->attr("refresh")(); });
  }

 private:
  static nb::list listed(const std::vector<TensorInfo>& tensors) {
    nb::list all;
    for (const TensorInfo& tensor : tensors) all.append(to_dict(tensor));
    return all;
  }

  std::shared_ptr<nb::object> object_;
};

}  // namespace

nb::dict to_dict(const Proof& proof) {
  return dict_of("proved", proof.proved, "reloaded", proof.reloaded, "unused", proof.unused,
                 "frozen", proof.frozen);
}

void bind_placement(nb::module_& module) {
  using Read = Lent<const PlacedModel::Read>;
  nb::class_<Read>(module, "WholeTensors")
      .def("read", [](const Read& self, const std::string& name) {
        return to_dict(without_gil([&] { return self.get()(name); }));
      });

  nb::class_<PlacedUpdate>(module, "PlacedUpdate")
      .def("info", [](const PlacedUpdate& self) { return to_dict(self.info()); })
      .def("is_empty", &PlacedUpdate::is_empty)
      .def("is_complete", &PlacedUpdate::is_complete)
      .def("commit", &PlacedUpdate::commit, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<PlacedSubscriber>(module, "PlacedSubscriber")
      .def("__init__",
           [](PlacedSubscriber* self, const StoreHandle& handle, nb::object model,
              const PlacedOptions& options, std::shared_ptr<Group> group) {
             new (self)
                 PlacedSubscriber(handle.store, std::make_shared<PythonModel>(std::move(model)),
                                  options, std::move(group));
           })
      .def(
          "fetch",
          [](PlacedSubscriber& self, double timeout, const VersionSelector& version, bool complete,
             const std::function<bool()>& stop) {
            std::optional<PlacedUpdate> update;
            run_without_gil([&] { update = self.fetch(Seconds(timeout), version, complete); },
                            stop);
            return update;
          },
          nb::arg("timeout"), nb::arg("version"), nb::arg("complete"), nb::arg("stop").none())
      .def(
          "prove",
          [](PlacedSubscriber& self) { return to_dict(without_gil([&] { return self.prove(); })); })
      .def(
          "stop_download", [](PlacedSubscriber& self) { Internal::stop_download(self); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("version", [](const PlacedSubscriber& self) { return to_dict(self.version()); });
}

}  // namespace weightpulse::python
