#include "bindings.h"
#include "progress_bar.h"

namespace weightpulse::python {

/// A keyword argument's value, not yet converted. Type checkers see a T. A value of another type
/// gets an error that names the keyword.
template <typename T>
struct Given {
  nb::handle value;
};

}  // namespace weightpulse::python

template <typename T>
struct nanobind::detail::type_caster<weightpulse::python::Given<T>> {
  NB_TYPE_CASTER(weightpulse::python::Given<T>, make_caster<T>::Name)
  bool from_python(handle source, auto /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    value.value = source;
    return true;
  }
};

namespace weightpulse::python {
namespace {

/// How Python spells a field of type T.
template <typename T>
struct Spelling {
  using Type = T;
  static T parse(T value) { return value; }
};
template <typename T>
struct Spelling<std::optional<T>> : Spelling<T> {};
template <>
struct Spelling<Seconds> {
  using Type = double;
  static Seconds parse(double seconds) { return Seconds(seconds); }
};
template <>
struct Spelling<Codec> {
  using Type = std::string;
  static Codec parse(const std::string& name) { return parse_codec(name); }
};
template <>
struct Spelling<DType> {
  using Type = std::string;
  static DType parse(const std::string& name) { return parse_dtype(name); }
};
template <>
struct Spelling<std::function<Credentials()>> {
  using Type = std::function<std::tuple<std::string, std::string, std::optional<std::string>>()>;
  static std::function<Credentials()> parse(const Type& ask) {
    return [ask]() -> Credentials {
      Type::result_type keys;
      run_python([&] { keys = ask(); });
      const auto& [access_key, secret_key, token] = keys;
      return {access_key, secret_key, token.value_or("")};
    };
  }
};

template <>
struct Spelling<Progress> {
  using Type = std::function<nb::object(std::string_view, uint64_t, uint64_t)>;
  /// The callback is held by a shared_ptr, since copying the function itself takes the GIL.
  static Progress parse(const Type& tell) {
    return [shared = std::make_shared<Type>(tell)](std::string_view stage, uint64_t done,
                                                   uint64_t total) {
      run_python([&] { (*shared)(stage, done, total); });
    };
  }
};

/// Adds a progress bar if stderr is a terminal. Only a long stage shows the bar, so that a training
/// loop's own bar is not disturbed at every step.
Execution with_bar(const Execution& given) {
  if (::isatty(STDERR_FILENO) == 0) return given;
  const auto bar = std::make_shared<std::pair<std::mutex, cli::ProgressBar>>(
      std::piecewise_construct, std::tuple(), std::tuple(Seconds(2)));
  return {given.threads, [bar](std::string_view stage, uint64_t done, uint64_t total) {
            // The lock is only tried: a child forked while another thread was drawing would wait
            // for ever.
            const std::unique_lock lock(bar->first, std::try_to_lock);
            if (lock) bar->second.draw(stage, done, total);
          }};
}

template <typename Options, typename T>
struct Field {
  Field(const char* keyword, T Options::* place) : name(keyword), member(place) {}

  /// None leaves the struct's default, but empties an optional.
  void set(Options& options, nb::handle given) const {
    if (given.is_none()) {
      if constexpr (std::is_assignable_v<T&, std::nullopt_t>) options.*member = std::nullopt;
      return;
    }
    typename Spelling<T>::Type value{};
    if (!nb::try_cast(given, value))
      throw InvalidArgument(std::string(name) + " cannot be " + nb::repr(given).c_str());
    options.*member = Spelling<T>::parse(value);
  }

  const char* name;
  T Options::* member;
};

/// Binds a struct whose constructor takes its fields as keywords.
template <typename Options, typename... T>
nb::class_<Options> bind(nb::module_& module, const char* name, Field<Options, T>... fields) {
  return nb::class_<Options>(module, name)
      .def(
          "__init__",
          [=](Options* self, Given<typename Spelling<T>::Type>... values) {
            Options options;
            (fields.set(options, values.value), ...);
            new (self) Options(std::move(options));
          },
          nb::kw_only(), (nb::arg(fields.name) = nb::none())...);
}

}  // namespace

void bind_options(nb::module_& module) {
  bind(module, "Execution", Field("threads", &Execution::threads),
       Field("progress", &Execution::progress))
      .def("with_bar", &with_bar);
  bind(module, "Cast", Field("dtype", &Cast::dtype), Field("keep", &Cast::keep))
      .def_prop_ro("dtype", [](const Cast& self) { return framework_name(self.dtype); })
      .def_ro("keep", &Cast::keep)
      .def("keeps", &Cast::keeps);
  bind(module, "DiffOptions", Field("codec", &DiffOptions::codec),
       Field("cast", &DiffOptions::cast), Field("execution", &DiffOptions::execution));
  bind(module, "StoreOptions", Field("timeout", &StoreOptions::timeout),
       Field("token", &StoreOptions::token), Field("ca_file", &StoreOptions::ca_file),
       Field("credentials", &StoreOptions::credentials),
       Field("anonymous", &StoreOptions::is_anonymous));
  bind(module, "StreamOptions", Field("sign_key", &StreamOptions::sign_key),
       Field("trust", &StreamOptions::trust), Field("secret", &StreamOptions::secret),
       Field("stream_id", &StreamOptions::stream_id), Field("warn", &StreamOptions::warn),
       Field("execution", &StreamOptions::execution),
       Field("start_from", &StreamOptions::start_from));
  bind(module, "Retention", Field("versions", &Retention::versions),
       Field("anchors", &Retention::anchors), Field("grace", &Retention::grace));
  bind(module, "PublisherOptions", Field("codec", &PublisherOptions::codec),
       Field("cast", &PublisherOptions::cast), Field("files", &PublisherOptions::files),
       Field("background", &PublisherOptions::background),
       Field("keep_every_step", &PublisherOptions::keep_every_step),
       Field("retention", &PublisherOptions::retention),
       Field("single_writer", &PublisherOptions::single_writer),
       Field("stream", &PublisherOptions::stream),
       Field("diff_on_device", &PublisherOptions::diff_on_device),
       Field("check_replicas", &PublisherOptions::check_replicas),
       Field("quantize", &PublisherOptions::quantize));
  bind(module, "SubscriberOptions", Field("max_age", &SubscriberOptions::max_age),
       Field("stream", &SubscriberOptions::stream),
       Field("downloads", &SubscriberOptions::downloads), Field("name", &SubscriberOptions::name),
       Field("tag", &SubscriberOptions::tag));
  bind(module, "EngineOptions", Field("host_copy", &EngineOptions::host_copy),
       Field("wants", &EngineOptions::wants), Field("subscriber", &EngineOptions::subscriber));
  bind(module, "PublishOptions", Field("anchor", &PublishOptions::anchor),
       Field("metadata", &PublishOptions::metadata));
  bind(module, "VersionSelector", Field("tag", &VersionSelector::tag),
       Field("step", &VersionSelector::step), Field("sequence", &VersionSelector::sequence));
  bind(module, "Hooks", Field("command", &Hooks::command), Field("post_url", &Hooks::post_url),
       Field("post_body", &Hooks::post_body), Field("post_key", &Hooks::post_key),
       Field("before_command", &Hooks::before_command));
  bind(module, "PlacedOptions", Field("host_copy", &PlacedOptions::host_copy),
       Field("started_from", &PlacedOptions::started_from),
       Field("subscriber", &PlacedOptions::subscriber), Field("frozen", &PlacedOptions::frozen));
  bind(module, "EngineClientOptions", Field("settings", &EngineClientOptions::settings),
       Field("api_key", &EngineClientOptions::api_key),
       Field("timeout", &EngineClientOptions::timeout), Field("warn", &EngineClientOptions::warn));
  bind(module, "FolderOptions", Field("version", &FolderOptions::version),
       Field("hooks", &FolderOptions::hooks), Field("subscriber", &FolderOptions::subscriber),
       Field("as_published", &FolderOptions::as_published),
       Field("in_place", &FolderOptions::in_place));
  bind(module, "TagOptions", Field("version", &TagOptions::version),
       Field("force", &TagOptions::force), Field("stream", &TagOptions::stream));
  bind(module, "MergeOptions", Field("spans", &MergeOptions::spans),
       Field("anchor", &MergeOptions::anchor), Field("stream", &MergeOptions::stream));
  bind(module, "ServerOptions", Field("host", &ServerOptions::host),
       Field("port", &ServerOptions::port), Field("token", &ServerOptions::token),
       Field("connections", &ServerOptions::connections),
       Field("cache_folder", &ServerOptions::cache_folder),
       Field("cache_bytes", &ServerOptions::cache_bytes), Field("warn", &ServerOptions::warn),
       Field("keep_cache", &ServerOptions::keep_cache), Field("reports", &ServerOptions::reports),
       Field("tls_certificate", &ServerOptions::tls_certificate),
       Field("tls_key", &ServerOptions::tls_key), Field("public", &ServerOptions::is_public));
  bind(module, "ProfileOptions", Field("cast", &ProfileOptions::cast),
       Field("max_gap", &ProfileOptions::max_gap),
       Field("learning_rate", &ProfileOptions::learning_rate),
       Field("step_time", &ProfileOptions::step_time),
       Field("utilisation", &ProfileOptions::utilisation),
       Field("execution", &ProfileOptions::execution),
       Field("quantize", &ProfileOptions::quantize));
}

}  // namespace weightpulse::python
