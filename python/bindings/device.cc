#include <nanobind/ndarray.h>

#include "bindings.h"

namespace weightpulse::python {
namespace {

/// A memoryview of `values`, which Python may use only during the call that receives the view.
template <typename T>
nb::object memory_view(std::span<T> values) {
  return nb::steal(
      PyMemoryView_FromMemory(const_cast<char*>(reinterpret_cast<const char*>(values.data())),
                              static_cast<Py_ssize_t>(values.size_bytes()), PyBUF_WRITE));
}

class PythonDevice final : public Device {
 public:
  explicit PythonDevice(nb::object object) : object_(shared_object(std::move(object))) {}

  void read(const StridedRows& from, MutableByteView out) override { move("read", from, out); }
  void write(const StridedRows& to, ByteView bytes) override { move("write", to, bytes); }
  void scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
               ByteView values) override {
    run_python([&] {
      object_->attr("scatter")(reinterpret_cast<uintptr_t>(data), width, memory_view(positions),
                               memory_view(values));
    });
  }

 private:
  void move(const char* method, const StridedRows& rows, ByteView bytes) const {
    run_python([&] {
      object_->attr(method)(reinterpret_cast<uintptr_t>(rows.data), rows.width,
                            nb::make_tuple(rows.rows, rows.columns),
                            nb::make_tuple(rows.row_stride, rows.column_stride),
                            memory_view(bytes));
    });
  }

  std::shared_ptr<nb::object> object_;
};

void make_room() {
  run_python([] { nb::module_::import_("torch.cuda").attr("empty_cache")(); });
}

CudaDevice& cuda_of(const DeviceHandle& handle) {
  return dynamic_cast<CudaDevice&>(*handle.device);
}

}  // namespace

void bind_device(nb::module_& module) {
  nb::class_<DeviceHandle>(module, "Device")
      .def_static("cuda",
                  [](int index) {
                    return DeviceHandle{
                        without_gil([&] { return cuda_device(index, nullptr, make_room); })};
                  })
      .def_static("portable",
                  [](nb::object object) {
                    return DeviceHandle{std::make_shared<PythonDevice>(std::move(object))};
                  })
      .def("use_stream", [](const DeviceHandle& self,
                            uintptr_t stream) { cuda_of(self).use_stream(pointer_to(stream)); })
      .def(
          "suspend",
          [](const DeviceHandle& self, bool is_suspended) { cuda_of(self).suspend(is_suspended); },
          nb::call_guard<nb::gil_scoped_release>());

  // Returns why the CUDA backend cannot be used on a GPU, or None if it can. A GPU that is merely
  // out of memory raises instead.
  module.def("cuda_fault", [](int index) -> std::optional<std::string> {
    try {
      run_without_gil([&] { cuda_device(index, nullptr, make_room); });
      return std::nullopt;
    } catch (const OutOfMemory&) {
      throw;
    } catch (const NotFound& error) {
      return error.what();
    } catch (const IoError& error) {
      return error.what();
    }
  });

  // The GPU's index and the address of a DLPack capsule's memory, or None if the memory is not on
  // an NVIDIA GPU.
  module.def("cuda_place",
             [](const nb::object& capsule) -> std::optional<std::tuple<int, uintptr_t>> {
               const auto array = nb::cast<nb::ndarray<nb::ro>>(capsule);
               if (array.device_type() != nb::device::cuda::value) return std::nullopt;
               return std::tuple(array.device_id(), reinterpret_cast<uintptr_t>(array.data()));
             });
}

}  // namespace weightpulse::python
