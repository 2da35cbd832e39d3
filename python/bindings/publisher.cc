#include "bindings.h"

namespace weightpulse::python {
namespace {

constexpr const char* kStepEnded = "this step has ended";

/// Tensors that Python keeps from step to step.
struct Converted {
  explicit Converted(const Tensors& tensors) : weights(read_only(weights_of(tensors))) {}
  Weights weights;
};

void bind_intake(nb::module_& module) {
  nb::class_<Lent<Intake>>(module, "Intake")
      .def("add", [](const Lent<Intake>& self, const Tensors& tensors) {
        run_released([&] { self.get().add(read_only(weights_of(tensors))); });
      });
}

/// Here a tensor has the shape of the whole, and the address and size of the shard.
std::vector<Shard> shards_of(const Tensors& tensors, const std::vector<uint64_t>& offsets) {
  std::vector<Shard> shards;
  for (MutableTensor& tensor : weights_of(tensors))
    shards.push_back(
        {std::move(tensor.info), offsets.at(shards.size()), tensor.data, tensor.device});
  return shards;
}

template <typename T>
nb::class_<Closable<T>> bind_writer(nb::module_& module, const char* name) {
  return nb::class_<Closable<T>>(module, name)
      .def("flush",
           [](const Closable<T>& self) {
             const auto publisher = self.get();
             return to_dict(released([&] { return publisher->flush(); }));
           })
      .def("workers",
           [](const Closable<T>& self) {
             const auto publisher = self.get();
             return to_dicts(released([&] { return publisher->workers(); }));
           })
      .def(
          "wait_for",
          [](const Closable<T>& self, uint64_t sequence, std::optional<uint64_t> workers,
             double timeout) {
            const auto publisher = self.get();
            return released(
                [&] { return publisher->wait_for(sequence, workers, Seconds(timeout)); });
          },
          nb::arg("sequence"), nb::arg("workers").none(), nb::arg("timeout"))
      .def("backlog", [](const Closable<T>& self) { return self.get()->backlog(); })
      .def(
          "describe",
          [](const Closable<T>& self, const nb::dict& files,
             const std::optional<std::vector<std::string>>& keep, const std::string& views) {
            const auto publisher = self.get();
            ModelDescription model = {{}, keep, views};
            for (const auto& [path, content] : files) {
              const ByteView bytes = view_of(nb::cast<nb::bytes>(content));
              model.files[nb::cast<std::string>(path)].assign(bytes.begin(), bytes.end());
            }
            run_released([&] { publisher->describe(std::move(model)); });
          },
          nb::arg("files"), nb::arg("keep").none(), nb::arg("views"))
      .def("found_tensors",
           [](const Closable<T>& self) {
             std::vector<nb::dict> listed;
             for (const TensorInfo& tensor : self.get()->found_tensors())
               listed.push_back(to_dict(tensor));
             return listed;
           })
      .def("close", &Closable<T>::close);
}

void bind_sharded(nb::module_& module) {
  nb::class_<Lent<ShardIntake>>(module, "ShardIntake")
      .def("add", [](const Lent<ShardIntake>& self, const Tensors& tensors,
                     const std::vector<uint64_t>& offsets) {
        run_released([&] { self.get().add(shards_of(tensors, offsets)); });
      });
  using Handle = Closable<ShardedPublisher>;
  bind_writer<ShardedPublisher>(module, "ShardedPublisher")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, const std::shared_ptr<Group>& group,
              const PublisherOptions& options) {
             new (self) Handle(released(
                 [&] { return std::make_unique<ShardedPublisher>(handle.store, group, options); }));
           })
      .def("publish",
           [](const Handle& self, const Tensors& tensors, const std::vector<uint64_t>& offsets,
              int64_t step, bool anchor, const std::string& metadata) {
             const auto publisher = self.get();
             return to_dict(released([&] {
               return publisher->publish(shards_of(tensors, offsets), step, anchor, metadata);
             }));
           })
      // If `fill` fails, `rest` is read to its end before the other ranks hear of it, since they
      // may be waiting in the collectives that make the remaining tensors.
      .def("publish_in_turn",
           [](const Handle& self, const nb::callable& fill, const nb::iterable& rest, int64_t step,
              bool anchor, const std::string& metadata) {
             const auto publisher = self.get();
             const auto fill_or_drain = [&](ShardIntake& intake) {
               try {
                 run_python([&] { lend(intake, kStepEnded, fill); });
               } catch (...) {
                 run_python([&] { nb::module_::import_("collections").attr("deque")(rest, 0); });
                 throw;
               }
             };
             return to_dict(released([&] {
               return publisher->publish_in_turn(fill_or_drain, step, anchor, metadata);
             }));
           });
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
      .def("wait", [](const ByteCount& self) { return released([&] { return uint64_t{self}; }); });
  bind_intake(module);
  bind_sharded(module);
  nb::class_<Converted>(module, "Weights").def(nb::init<const Tensors&>());
  using Handle = Closable<Publisher>;
  bind_writer<Publisher>(module, "Publisher")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, const PublisherOptions& options) {
             new (self) Handle(
                 released([&] { return std::make_unique<Publisher>(handle.store, options); }));
           })
      .def("publish",
           [](const Handle& self, const Converted& given, int64_t step, bool anchor,
              const std::string& metadata) {
             const auto publisher = self.get();
             return to_dict(released(
                 [&] { return publisher->publish(given.weights, step, anchor, metadata); }));
           })
      .def("publish_in_turn", [](const Handle& self, const nb::callable& fill, int64_t step,
                                 bool anchor, const std::string& metadata) {
        const auto publisher = self.get();
        const auto fill_in = [&](Intake& intake) {
          run_python([&] { lend(intake, kStepEnded, fill); });
        };
        return to_dict(
            released([&] { return publisher->publish(fill_in, step, anchor, metadata); }));
      });

  module.def(
      "publish",
      [](const Path& checkpoint, const StoreHandle& handle, int64_t step,
         const PublisherOptions& options, bool anchor, const std::optional<Path>& base,
         const std::string& metadata) {
        return to_dict(released([&] {
          return publish(Checkpoint::open(checkpoint), handle.store, step, options, anchor,
                         base ? std::optional(Checkpoint::open(*base)) : std::nullopt, metadata);
        }));
      },
      nb::arg("checkpoint"), nb::arg("store"), nb::arg("step"), nb::arg("options"),
      nb::arg("anchor"), nb::arg("base").none(), nb::arg("metadata"));
}

}  // namespace weightpulse::python
