#include "bindings.h"

namespace weightpulse::python {
namespace {

/// Tensors already converted to Weights, which Python keeps from step to step to avoid converting
/// them again.
struct Converted {
  explicit Converted(const Tensors& tensors) : weights(read_only(weights_of(tensors))) {}
  Weights weights;
};

using PublisherHandle = Closable<Publisher>;

/// With a `group`, the publisher is one rank of that group.
void construct(PublisherHandle* self, const StoreHandle& handle,
               const std::shared_ptr<Group>& group, const PublisherOptions& options) {
  new (self) PublisherHandle(without_gil([&] {
    return std::make_unique<Publisher>(group ? ShardedPublisher(handle.store, group, options)
                                             : Publisher(handle.store, options));
  }));
}

/// If `fill` fails, `rest` is read to its end before other ranks hear of the failure, since those
/// ranks may be waiting in the collectives that make the remaining tensors.
nb::dict publish_streaming(const PublisherHandle& self, const nb::callable& fill,
                           const nb::iterable& rest, int64_t step, const PublishOptions& options) {
  const auto publisher = self.get();
  const auto fill_or_drain = [&](Intake& intake) {
    try {
      run_python([&] { lend(intake, "this step has ended", fill); });
    } catch (...) {
      run_python([&] { nb::module_::import_("collections").attr("deque")(rest, 0); });
      throw;
    }
  };
  return to_dict(without_gil([&] { return publisher->publish(fill_or_drain, step, options); }));
}

void describe(const PublisherHandle& self, const nb::object& given) {
  const auto publisher = self.get();
  ModelDescription model = description_of(given);
  run_without_gil([&] { Internal::describe(*publisher, std::move(model)); });
}

}  // namespace

nb::dict to_dict(const Published& done) {
  const nb::object bytes = done.bytes.is_known() ? nb::cast(uint64_t{done.bytes})
                                                 : nb::cast(done.bytes, nb::rv_policy::copy);
  return dict_of("sequence", done.sequence, "step", done.step, "digest", done.digest.hex(),
                 "is_anchor", done.is_anchor, "bytes", bytes, "dense_bytes", done.dense_bytes,
                 "changed", done.changed, "elements", done.elements, "wait_seconds",
                 done.wait.count(), "encode_seconds", done.encode.count(), "upload_seconds",
                 done.upload.count());
}

void bind_publisher(nb::module_& module) {
  nb::class_<ByteCount>(module, "ByteCount")
      .def("is_known", &ByteCount::is_known)
      .def("wait",
           [](const ByteCount& self) { return without_gil([&] { return uint64_t{self}; }); });
  nb::class_<Lent<Intake>>(module, "Intake")
      .def("add", [](const Lent<Intake>& self, const Tensors& tensors) {
        run_without_gil([&] { self.get().add(read_only(weights_of(tensors))); });
      });
  nb::class_<Converted>(module, "Weights").def(nb::init<const Tensors&>());
  nb::class_<PublisherHandle>(module, "Publisher")
      .def("__init__", &construct, nb::arg("store"), nb::arg("group").none(), nb::arg("options"))
      .def("publish",
           [](const PublisherHandle& self, const Converted& given, int64_t step,
              const PublishOptions& options) {
             const auto publisher = self.get();
             return to_dict(
                 without_gil([&] { return publisher->publish(given.weights, step, options); }));
           })
      .def("publish_streaming", &publish_streaming)
      .def("describe", &describe)
      .def("flush",
           [](const PublisherHandle& self) {
             const auto publisher = self.get();
             return to_dict(without_gil([&] { return publisher->flush(); }));
           })
      .def("workers",
           [](const PublisherHandle& self) {
             const auto publisher = self.get();
             return to_dicts(without_gil([&] { return publisher->workers(); }));
           })
      .def(
          "wait_for",
          [](const PublisherHandle& self, uint64_t sequence, std::optional<uint64_t> workers,
             double timeout) {
            const auto publisher = self.get();
            return without_gil(
                [&] { return publisher->wait_for(sequence, workers, Seconds(timeout)); });
          },
          nb::arg("sequence"), nb::arg("workers").none(), nb::arg("timeout"))
      .def("backlog", [](const PublisherHandle& self) { return self.get()->backlog(); })
      .def("found_tensors",
           [](const PublisherHandle& self) {
             std::vector<nb::dict> listed;
             for (const TensorInfo& tensor : Internal::found_tensors(*self.get()))
               listed.push_back(to_dict(tensor));
             return listed;
           })
      .def("close", &PublisherHandle::close);

  module.def(
      "publish",
      [](const Path& checkpoint, const StoreHandle& handle, int64_t step,
         const PublisherOptions& options, const PublishOptions& step_options,
         const std::optional<Path>& base) {
        return to_dict(without_gil([&] {
          return publish(Checkpoint::open(checkpoint), handle.store, step, options, step_options,
                         base ? std::optional(Checkpoint::open(*base)) : std::nullopt);
        }));
      },
      nb::arg("checkpoint"), nb::arg("store"), nb::arg("step"), nb::arg("options"),
      nb::arg("step_options"), nb::arg("base").none());
}

}  // namespace weightpulse::python
