#include "bindings.h"

namespace weightpulse::python {
namespace {

class PythonModel final : public PlacedModel {
 public:
  explicit PythonModel(nb::object object) : object_(shared_object(std::move(object))) {}

  Placements place(const std::vector<TensorInfo>& tensors,
                   const std::vector<TensorInfo>& started_from) override {
    using Box = std::tuple<std::string, Numbers, Numbers, Numbers, uintptr_t, MaybeDevice>;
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
               names("rearranged")};
      for (const nb::handle each : given.attr("boxes")) {
        const auto [name, offset, shape, strides, address, device] = nb::cast<Box>(each);
        found.boxes.push_back(
            {name, offset, shape, pointer_to(address), strides, device ? device->device : nullptr});
      }
    });
    return found;
  }

  bool has_moved() override {
    bool moved = false;
    run_python([&] { moved = nb::cast<bool>(object_->attr("has_moved")()); });
    return moved;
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

nb::dict proof_dict(const Proof& proof) {
  return dict_of("proved", proof.proved, "reloaded", proof.reloaded, "unused", proof.unused);
}

}  // namespace

void bind_placement(nb::module_& module) {
  using Read = Lent<const PlacedModel::Read>;
  nb::class_<Read>(module, "WholeTensors")
      .def("read", [](const Read& self, const std::string& name) {
        return to_dict(released([&] { return self.get()(name); }));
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
          [](PlacedSubscriber& self, double timeout, const Wanted& wanted,
             const std::function<bool()>& stop) {
            std::optional<PlacedUpdate> update;
            run_released([&] { update = self.fetch(Seconds(timeout), wanted); }, stop);
            return update;
          },
          nb::arg("timeout"), nb::arg("wanted"), nb::arg("stop").none())
      .def(
          "prove",
          [](PlacedSubscriber& self) { return proof_dict(released([&] { return self.prove(); })); })
      .def("stop_download", &PlacedSubscriber::stop_download,
           nb::call_guard<nb::gil_scoped_release>())
      .def("version", [](const PlacedSubscriber& self) { return to_dict(self.version()); });

  nb::class_<EngineClient>(module, "EngineClient")
      .def(nb::init<const std::string&, EngineClientOptions>())
      .def("update", [](EngineClient& self, uint64_t sequence, bool complete) {
        const ServerUpdate done = released([&] { return self.update(sequence, complete); });
        return dict_of("info", to_dict(done.synced), "pause", done.pause.count(), "was_complete",
                       done.was_complete, "proof", proof_dict(done.proof));
      });
}

}  // namespace weightpulse::python
