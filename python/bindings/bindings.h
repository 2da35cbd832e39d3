#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>
#include <weightpulse/internal/access.h>
#include <weightpulse/weightpulse.h>

/// The private module weightpulse._core. It takes the library's option structs, and gives results
/// as dicts, which the package around it turns into dataclasses.
namespace weightpulse::python {

namespace nb = nanobind;
using Path = std::filesystem::path;

/// A device, as Python holds it.
struct DeviceHandle {
  std::shared_ptr<Device> device;
};
using MaybeDevice = std::optional<DeviceHandle>;

inline uint8_t* pointer_to(uintptr_t address) {
  return reinterpret_cast<uint8_t*>(address);  // NOLINT(performance-no-int-to-ptr)
}

using Numbers = std::vector<uint64_t>;
/// Python's PlacementSpec, which has the fields of a Placement.
using PlacementTuple =
    std::tuple<std::string, Numbers, Numbers, uintptr_t, Numbers, MaybeDevice, Numbers>;
Placement placement_of(const PlacementTuple& fields);
/// Python's TensorSpec: name, dtype, shape, address or placements, size and device. The Python side
/// keeps that memory alive.
using TensorTuple =
    std::tuple<std::string, std::string, Numbers,
               std::variant<uintptr_t, std::vector<PlacementTuple>>, size_t, MaybeDevice>;
using Tensors = std::vector<TensorTuple>;
MutableWeights weights_of(const Tensors& tensors);

/// Runs `body` without the GIL. Ctrl-C ends it, as does any `stop` that returns true.
void run_without_gil(const std::function<void()>& body, const std::function<bool()>& stop = {});

template <typename Body>
auto without_gil(Body body) {
  std::optional<decltype(body())> result;
  run_without_gil([&] { result.emplace(body()); });
  return std::move(result).value();  // NOLINT(bugprone-unchecked-optional-access)
}

/// Runs Python code with the GIL. A Python exception travels through the library as an Error, so
/// that other ranks learn its kind, and reaches the Python caller as the original exception.
void run_python(const std::function<void()>& body);

/// Wraps a Python object so that any thread may drop the last reference, even without the GIL.
std::shared_ptr<nb::object> shared_object(nb::object object);

/// Owns an object whose destructor waits for threads, which may need the GIL to finish.
template <typename T>
class Closable {
 public:
  explicit Closable(std::unique_ptr<T> object)
      : object_(object.release(), [process = ::getpid()](T* last) {
          // A forked child lacks the threads that the destructor waits for, so it leaks the object.
          if (::getpid() != process) return;
          const nb::gil_scoped_release release;
          delete last;
        }) {}

  /// Keeps the object alive through a call, even if another thread closes it.
  std::shared_ptr<T> get() const {
    if (!object_) throw InvalidArgument("this object is closed");
    return object_;
  }
  void close() { object_.reset(); }

 private:
  std::shared_ptr<T> object_;
};

/// An object that Python may use during one call. Afterwards, `get` throws InvalidArgument with the
/// message `too_late`.
template <typename T>
struct Lent {
  T* object;
  const char* too_late;

  T& get() const {
    if (object == nullptr) throw InvalidArgument(too_late);
    return *object;
  }
};

/// Calls `body` with `object` as a Lent. Needs the GIL.
template <typename T, typename Body>
auto lend(T& object, const char* too_late, const Body& body) {
  const nb::object lent = nb::cast(Lent<T>{&object, too_late});
  const auto take_back = [](Lent<T>* handle) { handle->object = nullptr; };
  const std::unique_ptr<Lent<T>, decltype(take_back)> loan(nb::cast<Lent<T>*>(lent), take_back);
  return body(lent);
}

/// A store, as Python holds it.
struct StoreHandle {
  std::shared_ptr<Store> store;
};

/// Converts Python's Description.
ModelDescription description_of(const nb::object& given);

/// Wraps a Python object that has the methods of a Mirror.
std::shared_ptr<Mirror> mirror_of(nb::object object);

/// Builds a dict from alternating names and values.
inline nb::dict dict_of() { return {}; }
template <typename Value, typename... Rest>
nb::dict dict_of(const char* name, const Value& value, const Rest&... rest) {
  nb::dict out = dict_of(rest...);
  out[name] = value;
  return out;
}

ByteView view_of(const nb::bytes& bytes);
nb::dict to_dict(const TensorInfo& tensor);
nb::dict to_dict(const TensorChanges& changes);
nb::dict to_dict(const Published& published);
nb::dict to_dict(const Proof& proof);
nb::dict to_dict(const Synced& synced);
nb::dict to_dict(const Version& version);
std::vector<nb::dict> to_dicts(const std::vector<WorkerStatus>& workers);
std::optional<nb::dict> to_dict(const std::optional<Version>& version);

void bind_control(nb::module_& module);
void bind_device(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_group(nb::module_& module);
void bind_options(nb::module_& module);
void bind_patch(nb::module_& module);
void bind_placement(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_publisher(nb::module_& module);
void bind_recipe(nb::module_& module);
void bind_server(nb::module_& module);
void bind_store(nb::module_& module);
void bind_stream(nb::module_& module);
void bind_subscriber(nb::module_& module);

}  // namespace weightpulse::python
