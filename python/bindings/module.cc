#include "bindings.h"

namespace weightpulse::python {
namespace {

// Taking the GIL back can cost a whole switch interval, so it is not done at every check.
constexpr std::chrono::milliseconds kSignalPeriod{100};

bool on_main_thread() {
  const nb::module_ threading = nb::module_::import_("threading");
  return threading.attr("main_thread")().attr("ident").equal(threading.attr("get_ident")());
}

struct PythonFailure : Error {
  using Error::Error;
  std::exception_ptr original = std::current_exception();
};

nb::object error_type(ErrorKind kind) {
  return nb::module_::import_("weightpulse._errors").attr(std::string(to_string(kind)).c_str());
}

void translate_errors(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonFailure& failure) {
    try {
      std::rethrow_exception(failure.original);
    } catch (nb::python_error& error) {
      error.restore();
    }
  } catch (const Error& error) {
    const nb::object type = error_type(error.kind());
    const std::string_view what = error.what();
    const nb::object message = nb::steal(
        PyUnicode_DecodeUTF8(what.data(), static_cast<Py_ssize_t>(what.size()), "replace"));
    PyErr_SetObject(type.ptr(), message.ptr());
  }
}

/// Makes this process exit with 1 where it would have exited with 0. The C library's exit handlers
/// run after Python's. A handler may call `exit` again, and the remaining handlers still run.
void fail_at_exit() {
  static int failed_process = 0;
  failed_process = ::getpid();
  ::on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0 && failed_process == ::getpid())
          std::exit(1);  // NOLINT(concurrency-mt-unsafe)
      },
      nullptr);
}

/// The address of a NumPy array's data. The buffer is requested without a format, since bfloat16
/// has none.
uintptr_t address_of(nb::handle array) {
  Py_buffer view;
  if (PyObject_GetBuffer(array.ptr(), &view, PyBUF_STRIDES) != 0) throw nb::python_error();
  const auto address = reinterpret_cast<uintptr_t>(view.buf);
  PyBuffer_Release(&view);
  return address;
}

}  // namespace

std::shared_ptr<nb::object> shared_object(nb::object object) {
  return {new nb::object(std::move(object)), [](nb::object* last) {
            const nb::gil_scoped_acquire acquire;
            delete last;
          }};
}

void run_python(const std::function<void()>& body) {
  const nb::gil_scoped_acquire acquire;
  try {
    body();
  } catch (const nb::python_error& error) {
    for (int code = static_cast<int>(ErrorKind::kInvalidArgument);
         code <= static_cast<int>(ErrorKind::kCancelled); ++code) {
      const auto kind = static_cast<ErrorKind>(code);
      if (error.matches(error_type(kind)))
        throw PythonFailure(kind, nb::str(error.value()).c_str());
    }
    throw PythonFailure(ErrorKind::kCancelled, nb::repr(error.value()).c_str());
  }
}

void run_without_gil(const std::function<void()>& body, const std::function<bool()>& stop) {
  const bool interruptible = stop || on_main_thread();
  const nb::gil_scoped_release release;
  auto checked = std::chrono::steady_clock::now();
  const InterruptScope scope([&] {
    if (!interruptible || std::chrono::steady_clock::now() - checked < kSignalPeriod) return;
    const nb::gil_scoped_acquire acquire;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (stop && stop()) throw Cancelled("asked to stop");
    checked = std::chrono::steady_clock::now();
  });
  body();
}

}  // namespace weightpulse::python

NB_MODULE(_core, module) {
  using namespace weightpulse::python;
  // Objects that are still alive when the interpreter exits are the program's business.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_errors);
  module.def("version", &weightpulse::version);
  module.def("simd_target", &weightpulse::simd_target);
  module.def("fail_at_exit", &fail_at_exit);
  module.def("address_of", &address_of);
  bind_options(module);
  bind_recipe(module);
  bind_device(module);
  bind_patch(module);
  bind_store(module);
  bind_stream(module);
  bind_group(module);
  bind_publisher(module);
  bind_subscriber(module);
  bind_engine(module);
  bind_placement(module);
  bind_control(module);
  bind_server(module);
  bind_profile(module);
}
