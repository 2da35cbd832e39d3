#include "bindings.h"

namespace weightpulse::python {
namespace {

/// A store whose methods are those of a Python object.
class PythonStore final : public Store {
 public:
  PythonStore(nb::object object, std::string name)
      : object_(std::move(object)), name_(std::move(name)) {}
  PythonStore(const PythonStore&) = delete;
  PythonStore& operator=(const PythonStore&) = delete;
  ~PythonStore() override {
    const nb::gil_scoped_acquire acquire;
    object_.reset();
  }

  std::optional<Bytes> get(const std::string& key, const ReadOptions& options) override {
    return call("get", [&](nb::handle method) -> std::optional<Bytes> {
      const auto length =
          options.length == UINT64_MAX ? std::nullopt : std::optional(options.length);
      const nb::object result = method(key, options.offset, length);
      if (result.is_none()) return std::nullopt;
      const nb::bytes bytes(result);
      return Bytes(view_of(bytes).begin(), view_of(bytes).end());
    });
  }
  void put(const std::string& key, const Blob& bytes) override { write("put", key, bytes); }
  bool create(const std::string& key, const Blob& bytes) override {
    return write("create", key, bytes);
  }
  void remove(const std::string& key) override {
    call("remove", [&](nb::handle method) { return method(key).is_none(); });
  }
  std::vector<std::string> list(const std::string& folder) override {
    return call("list", [&](nb::handle method) {
      return nb::cast<std::vector<std::string>>(nb::list(method(folder)));
    });
  }
  std::string name() const override { return name_; }

 private:
  template <typename Body>
  std::invoke_result_t<Body, nb::handle> call(const char* method, Body body) {
    const nb::gil_scoped_acquire acquire;
    try {
      return body(nb::object(object_.attr(method)));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw StoreError(name_ + ": " + method + " raised " + nb::repr(error.value()).c_str());
    } catch (const nb::cast_error&) {
      throw StoreError(name_ + ": " + method + " returned the wrong type");
    }
  }

  bool write(const char* name, const std::string& key, const Blob& bytes) {
    return call(name, [&](nb::handle method) {
      return lend(bytes, "a store may read its data only during the call", [&](nb::handle lent) {
        const nb::object chunks =
            nb::module_::import_("weightpulse._api.store").attr("chunks_of")(lent);
        return static_cast<bool>(nb::bool_(method(key, chunks)));
      });
    });
  }

  nb::object object_;
  std::string name_;
};

void bind_handle(nb::module_& module) {
  nb::class_<StoreHandle>(module, "Store")
      .def("name", [](const StoreHandle& self) { return self.store->name(); })
      .def(
          "get",
          [](const StoreHandle& self, const std::string& key, uint64_t offset,
             std::optional<uint64_t> length) {
            const auto bytes = without_gil(
                [&] { return self.store->get(key, {offset, length.value_or(UINT64_MAX)}); });
            return bytes ? std::optional(nb::bytes(bytes->data(), bytes->size())) : std::nullopt;
          },
          nb::arg("key"), nb::arg("offset"), nb::arg("length").none())
      .def("put",
           [](const StoreHandle& self, const std::string& key, const nb::bytes& data) {
             run_without_gil([&, blob = BlobView(view_of(data))] { self.store->put(key, blob); });
           })
      .def("create",
           [](const StoreHandle& self, const std::string& key, const nb::bytes& data) {
             return without_gil(
                 [&, blob = BlobView(view_of(data))] { return self.store->create(key, blob); });
           })
      .def("remove",
           [](const StoreHandle& self, const std::string& key) {
             run_without_gil([&] { self.store->remove(key); });
           })
      .def("list", [](const StoreHandle& self, const std::string& folder) {
        return without_gil([&] { return self.store->list(folder); });
      });
}

}  // namespace

ByteView view_of(const nb::bytes& bytes) { return as_bytes({bytes.c_str(), bytes.size()}); }

void bind_store(nb::module_& module) {
  bind_handle(module);
  nb::class_<Lent<const Blob>>(module, "Blob")
      .def("size", [](const Lent<const Blob>& self) { return self.get().size(); })
      .def("read", [](const Lent<const Blob>& self, uint64_t offset, size_t size) {
        Bytes bytes(size);
        self.get().read(offset, bytes);
        return nb::bytes(bytes.data(), bytes.size());
      });

  module.def("open_store", [](const std::string& url, const StoreOptions& options) {
    return StoreHandle{open_store(url, options)};
  });
  module.def("wrap_store", [](nb::object object, std::string name) {
    return StoreHandle{std::make_shared<PythonStore>(std::move(object), std::move(name))};
  });
  module.def("doctor", [](const StoreHandle& handle, bool read_only) {
    std::vector<nb::dict> checks;
    for (const Check& check : without_gil([&] { return doctor(*handle.store, read_only); })) {
      checks.push_back(dict_of("name", check.name, "passed", check.passed, "detail", check.detail));
    }
    return checks;
  });
}

}  // namespace weightpulse::python
