#include "bindings.h"

namespace weightpulse::python {
namespace {

using Path = std::filesystem::path;

void bind_intake(nb::module_& module) {
  nb::class_<Lent<Intake>>(module, "Intake")
      .def("add",
           [](const Lent<Intake>& self, const Tensors& tensors) {
             run_released([&] { self.get().add(read_only(weights_of(tensors))); });
           })
      .def("base",
           [](const Lent<Intake>& self) {
             const std::optional<Digest> base = self.get().base();
             return base ? std::optional(base->hex()) : std::nullopt;
           })
      .def("add_changes", [](const Lent<Intake>& self, const std::string& name,
                             const Tensors& positions_and_values) {
        const MutableWeights lists = weights_of(positions_and_values);
        const auto* positions = reinterpret_cast<const int64_t*>(lists.at(0).data.data());
        run_released([&] {
          self.get().add_changes(name, {positions, lists[0].data.size() / sizeof(int64_t)},
                                 lists.at(1).data);
        });
      });
}

}  // namespace

PublisherOptions publisher_options_of(const nb::dict& options) {
  const auto retention = field<std::optional<nb::dict>>(options, "retention");
  return {parse_codec(field<std::string>(options, "codec")),
          cast_of(options),
          field<std::optional<Path>>(options, "files").value_or(Path()),
          field<std::optional<bool>>(options, "background"),
          field<bool>(options, "keep_every_step"),
          retention ? std::optional(retention_of(*retention)) : std::nullopt,
          field<bool>(options, "single_writer"),
          stream_options_of(options)};
}

nb::dict to_dict(const Published& done) {
  return dict_of("sequence", done.sequence, "step", done.step, "digest", done.digest.hex(),
                 "is_anchor", done.is_anchor, "bytes", done.bytes, "dense_bytes", done.dense_bytes,
                 "changed", done.changed, "elements", done.elements);
}

void bind_publisher(nb::module_& module) {
  bind_intake(module);
  using Handle = Closable<Publisher>;
  nb::class_<Handle>(module, "Publisher")
      .def("__init__",
           [](Handle* self, const StoreHandle& handle, const nb::dict& options) {
             const PublisherOptions parsed = publisher_options_of(options);
             new (self) Handle(
                 released([&] { return std::make_unique<Publisher>(handle.store, parsed); }));
           })
      .def("publish",
           [](const Handle& self, const Tensors& weights, int64_t step, bool anchor) {
             const auto publisher = self.get();
             return to_dict(released(
                 [&] { return publisher->publish(read_only(weights_of(weights)), step, anchor); }));
           })
      .def("publish_from",
           [](const Handle& self, const nb::callable& fill, int64_t step, bool anchor) {
             const auto publisher = self.get();
             return to_dict(released([&] {
               return publisher->publish(
                   [&](Intake& intake) {
                     const nb::gil_scoped_acquire acquire;
                     lend(intake, "this step has ended", fill);
                   },
                   step, anchor);
             }));
           })
      .def("flush",
           [](const Handle& self) {
             const auto publisher = self.get();
             return to_dict(released([&] { return publisher->flush(); }));
           })
      .def("close", &Handle::close);

  module.def("publish", [](const Path& checkpoint, const StoreHandle& handle, int64_t step,
                           const nb::dict& options) {
    const PublisherOptions parsed = publisher_options_of(options);
    const auto base = field<std::optional<Path>>(options, "base");
    const auto anchor = field<bool>(options, "anchor");
    return to_dict(released([&] {
      return publish(Checkpoint::open(checkpoint), handle.store, step, parsed, anchor,
                     base ? std::optional(Checkpoint::open(*base)) : std::nullopt);
    }));
  });
}

}  // namespace weightpulse::python
