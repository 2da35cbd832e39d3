#include "bindings.h"

namespace weightpulse::python {
namespace {

using Gather = std::function<nb::list(nb::bytes)>;

Ranks ranks_of(unsigned rank, Gather gather) {
  return {rank, [gather = std::move(gather)](ByteView own) {
            const nb::gil_scoped_acquire acquire;
            std::vector<Bytes> all;
            for (const nb::handle each : gather(nb::bytes(own.data(), own.size()))) {
              const ByteView bytes = view_of(nb::cast<nb::bytes>(each));
              all.emplace_back(bytes.begin(), bytes.end());
            }
            return all;
          }};
}

}  // namespace

void bind_sharded(nb::module_& module) {
  module.def("check_publisher_options",
             [](const nb::dict& options) { publisher_options_of(options); });
  module.def("check_tensors", [](const Tensors& tensors) { weights_of(tensors); });
  using Handle = Closable<ShardedPublisher>;
  nb::class_<Handle>(module, "ShardedPublisher")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, unsigned rank, const Gather& gather,
              const nb::dict& options) {
             const PublisherOptions parsed = publisher_options_of(options);
             const Ranks ranks = ranks_of(rank, gather);
             new (self) Handle(released(
                 [&] { return std::make_unique<ShardedPublisher>(handle.store, ranks, parsed); }));
           })
      // Here a tensor has the shape of the whole, and the address and size of the shard.
      .def("publish",
           [](const Handle& self, const Tensors& tensors, const std::vector<uint64_t>& offsets,
              int64_t step, bool anchor) {
             const auto publisher = self.get();
             std::vector<Shard> shards;
             for (MutableTensor& tensor : weights_of(tensors))
               shards.push_back({std::move(tensor.info), offsets.at(shards.size()), tensor.data});
             return to_dict(released([&] { return publisher->publish(shards, step, anchor); }));
           })
      .def("flush",
           [](const Handle& self) {
             const auto publisher = self.get();
             return to_dict(released([&] { return publisher->flush(); }));
           })
      .def("close", &Handle::close);
}

}  // namespace weightpulse::python
