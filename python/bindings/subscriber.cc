#include "bindings.h"

namespace weightpulse::python {

nb::dict to_dict(const Synced& synced) {
  return dict_of("version", to_dict(synced.version), "bytes", synced.bytes, "patches",
                 synced.patches, "from_anchor", synced.from_anchor, "repaired", synced.repaired,
                 "download_seconds", synced.download.count(), "prepare_seconds",
                 synced.prepare.count(), "pause_seconds", synced.pause.count());
}

namespace {

class PythonMirror final : public Mirror {
 public:
  explicit PythonMirror(nb::object object) : object_(std::move(object)) {}
  PythonMirror(const PythonMirror&) = delete;
  PythonMirror& operator=(const PythonMirror&) = delete;
  ~PythonMirror() override {
    const nb::gil_scoped_acquire acquire;
    object_.reset();
  }

  MutableWeights attach(const std::vector<TensorInfo>& tensors, const std::string& views) override {
    Tensors copy;
    run_python([&] {
      nb::list listed;
      for (const TensorInfo& tensor : tensors) listed.append(to_dict(tensor));
      copy =
          nb::cast<Tensors>(object_.attr("attach")(listed, nb::bytes(views.data(), views.size())));
    });
    return weights_of(copy);
  }

  bool has_moved() override {
    bool moved = false;
    run_python([&] { moved = nb::cast<bool>(object_.attr("has_moved")()); });
    return moved;
  }

  std::vector<std::string> read_back() override {
    std::vector<std::string> names;
    run_python([&] { names = nb::cast<std::vector<std::string>>(object_.attr("read_back")()); });
    return names;
  }

  std::function<void()> stage(const std::vector<std::string>& names,
                              const std::optional<Update>& update) override {
    std::function<void()> write;
    run_python([&] {
      const nb::object copy = nb::cast(update, nb::rv_policy::copy);
      const nb::object staged = object_.attr("stage")(names, copy);
      if (!staged.is_none()) write = nb::cast<std::function<void()>>(staged);
    });
    if (!write) return {};
    return [write] { run_python(write); };
  }

 private:
  nb::object object_;
};

void bind_folders(nb::module_& module) {
  module.def("sync",
             [](const StoreHandle& handle, const Path& folder, const FolderOptions& options) {
               return to_dict(without_gil([&] { return sync(handle.store, folder, options); }));
             });
  module.def("follow", [](const StoreHandle& handle, const Path& folder, FolderOptions options,
                          const std::function<void(nb::dict)>& synced,
                          const std::function<bool()>& stop, const std::string& probe) {
    Execution& execution = options.subscriber.stream.execution;
    if (!probe.empty()) execution = Probe(probe).watching(execution);
    options.synced = [&](const Synced& result) {
      const nb::gil_scoped_acquire acquire;
      synced(to_dict(result));
    };
    run_without_gil([&] { follow(handle.store, folder, options); }, stop);
  });
}

}  // namespace

std::shared_ptr<Mirror> mirror_of(nb::object object) {
  return std::make_shared<PythonMirror>(std::move(object));
}

void bind_subscriber(nb::module_& module) {
  bind_folders(module);
  nb::class_<StreamUpdate>(module, "StreamUpdate")
      .def("commit", &StreamUpdate::commit, nb::call_guard<nb::gil_scoped_release>())
      .def("info", [](const StreamUpdate& self) { return to_dict(self.info()); })
      .def("changed_tensors", &StreamUpdate::changed_tensors);

  nb::class_<Subscriber>(module, "Subscriber")
      .def_static("mirrored",
                  [](const StoreHandle& handle, nb::object object, const SubscriberOptions& options,
                     const Tensors& weights) {
                    const std::shared_ptr<Mirror> mirror = mirror_of(std::move(object));
                    return without_gil([&] {
                      return Internal::mirrored(handle.store, mirror, options, weights_of(weights));
                    });
                  })
      .def("fetch",
           [](Subscriber& self, double timeout) {
             return without_gil([&] { return self.fetch(Seconds(timeout)); });
           })
      .def("fetch_current",
           [](Subscriber& self, double timeout, const VersionSelector& version) {
             return without_gil([&] { return self.fetch_current(Seconds(timeout), version); });
           })
      .def(
          "stop_download", [](Subscriber& self) { Internal::stop_download(self); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("version", [](const Subscriber& self) { return to_dict(self.version()); });
}

}  // namespace weightpulse::python
