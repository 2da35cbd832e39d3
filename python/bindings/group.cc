#include <future>

#include "bindings.h"

namespace weightpulse::python {
namespace {

/// Runs `body` on a new thread, since Python runs signal handlers only on the main thread. Ctrl-C
/// then cannot come between the collectives of one exchange, which would put the ranks out of step.
void run_beyond_signals(const std::function<void()>& body) {
  std::async(std::launch::async, run_python, body).get();
}

Ranks ranks_of(unsigned rank, std::function<nb::list(nb::bytes)> gather) {
  return {rank, [gather = std::move(gather)](ByteView own) {
            std::vector<Bytes> all;
            run_beyond_signals([&] {
              for (const nb::handle each : gather(nb::bytes(own.data(), own.size()))) {
                const ByteView bytes = view_of(nb::cast<nb::bytes>(each));
                all.emplace_back(bytes.begin(), bytes.end());
              }
            });
            return all;
          }};
}

using Transfer = std::function<void(nb::object, std::vector<unsigned>)>;

Broadcaster::Transfer transfer_of(Transfer transfer) {
  return [transfer = std::move(transfer)](MutableByteView bytes,
                                          const std::vector<unsigned>& receivers) {
    run_beyond_signals([&] {
      char none = 0;
      char* data = bytes.empty() ? &none : reinterpret_cast<char*>(bytes.data());
      transfer(nb::steal(PyMemoryView_FromMemory(data, static_cast<Py_ssize_t>(bytes.size()),
                                                 PyBUF_WRITE)),
               receivers);
    });
  };
}

nb::list transfer_list(const std::vector<Resharding::Transfer>& transfers) {
  nb::list listed;
  for (const auto& [rank, box, offset, shape] : transfers)
    listed.append(nb::make_tuple(rank, box, offset, shape));
  return listed;
}

nb::dict broadcast_dict(const Broadcast& done) {
  return dict_of("digest", done.digest.hex(), "bytes", done.bytes, "repaired", done.repaired);
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<Group>(module, "Group")
      .def(nb::init<>())
      .def("__init__",
           [](Group* self, unsigned rank, std::function<nb::list(nb::bytes)> gather) {
             new (self) Group(ranks_of(rank, std::move(gather)));
           })
      .def("together",
           [](Group& self, const nb::callable& work) {
             nb::object result;
             run_without_gil([&] { self.together([&] { run_python([&] { result = work(); }); }); });
             return result;
           })
      .def("exchange",
           [](Group& self, const nb::bytes& own) {
             std::vector<nb::bytes> all;
             for (const Bytes& each :
                  without_gil([&, view = view_of(own)] { return self.exchange(view); }))
               all.emplace_back(each.data(), each.size());
             return all;
           })
      .def(
          "plan_resharding",
          [](Group& self, const Tensors& tensors, const std::optional<Cast>& compare_as,
             const Execution& execution) {
            std::vector<nb::dict> plans;
            for (const Resharding& plan : without_gil([&] {
                   return Internal::plan_resharding(self, read_only(weights_of(tensors)),
                                                    compare_as, execution);
                 })) {
              plans.push_back(dict_of("tensor", to_dict(plan.tensor), "needs_all_to_all",
                                      plan.needs_all_to_all, "first_row", plan.first_row, "rows",
                                      plan.rows, "sends", transfer_list(plan.sends), "receives",
                                      transfer_list(plan.receives)));
            }
            return plans;
          },
          nb::arg("tensors"), nb::arg("compare_as").none(), nb::arg("execution"));

  nb::class_<Broadcaster>(module, "Broadcaster")
      .def("__init__",
           [](Broadcaster* self, std::shared_ptr<Group> group, unsigned source, Transfer transfer,
              bool diff_on_device) {
             new (self) Broadcaster(std::move(group), source, transfer_of(std::move(transfer)),
                                    diff_on_device);
           })
      .def("send",
           [](Broadcaster& self, const Tensors& weights, const DiffOptions& options,
              const std::string& views) {
             return broadcast_dict(without_gil([&] {
               return Internal::send(self, read_only(weights_of(weights)), options, views);
             }));
           })
      .def("receive", [](Broadcaster& self, nb::object object, const Execution& execution) {
        const std::shared_ptr<Mirror> mirror = mirror_of(std::move(object));
        return broadcast_dict(
            without_gil([&] { return Internal::receive(self, *mirror, execution); }));
      });
}

}  // namespace weightpulse::python
