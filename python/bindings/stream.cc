#include <algorithm>

#include "bindings.h"

namespace weightpulse::python {
namespace {

nb::dict link_dict(const Link& link) {
  return dict_of("start", link.start, "end", link.end, "bytes", link.bytes);
}

std::vector<nb::dict> link_dicts(const std::vector<Link>& links) {
  std::vector<nb::dict> out;
  std::ranges::transform(links, std::back_inserter(out), link_dict);
  return out;
}

}  // namespace

nb::dict to_dict(const Version& version) {
  const nb::object metadata = version.metadata.empty()
                                  ? nb::none()
                                  : nb::module_::import_("json").attr("loads")(version.metadata);
  return dict_of("sequence", version.sequence, "digest", version.digest.hex(), "step", version.step,
                 "time", version.time, "metadata", metadata, "epoch", version.epoch);
}

std::vector<nb::dict> to_dicts(const std::vector<WorkerStatus>& workers) {
  std::vector<nb::dict> out(workers.size());
  std::ranges::transform(workers, out.begin(), [](const WorkerStatus& worker) {
    return dict_of("name", worker.name, "sequence", worker.sequence, "lag", worker.lag, "time",
                   worker.time, "pause_seconds", worker.pause.count(), "error",
                   worker.error.empty() ? std::nullopt : std::optional(worker.error),
                   "silence_seconds", worker.silence.count(), "bytes", worker.bytes, "is_dead",
                   worker.is_dead);
  });
  return out;
}

std::optional<nb::dict> to_dict(const std::optional<Version>& version) {
  return version ? std::optional(to_dict(*version)) : std::nullopt;
}

void bind_stream(nb::module_& module) {
  module.def("keygen", &keygen);
  module.def("inspect", [](const StoreHandle& handle, const StreamOptions& options, bool thorough) {
    const StreamInfo info = without_gil(
        [&] { return thorough ? verify(handle.store, options) : inspect(handle.store, options); });
    nb::list versions;
    for (const Version& version : info.versions) versions.append(to_dict(version));
    nb::list tensors;
    for (const TensorInfo& tensor : info.tensors) tensors.append(to_dict(tensor));
    const nb::dict tags;
    for (const auto& [name, version] : info.tags) tags[name.c_str()] = to_dict(version);
    return dict_of("tags", tags, "id", info.id, "tensors", tensors, "versions", versions, "links",
                   link_dicts(info.links), "dense_bytes", info.dense_bytes, "join_bytes",
                   info.join_bytes, "is_signed", info.is_signed, "is_encrypted", info.is_encrypted,
                   "start_from",
                   info.start_from.empty() ? std::nullopt : std::optional(info.start_from));
  });
  module.def("tag",
             [](const StoreHandle& handle, const std::string& name, const TagOptions& options) {
               return to_dict(without_gil([&] { return tag(handle.store, name, options); }));
             });
  module.def("untag",
             [](const StoreHandle& handle, const std::string& name, const StreamOptions& options) {
               run_without_gil([&] { untag(handle.store, name, options); });
             });
  module.def("merge", [](const StoreHandle& handle, const MergeOptions& options) {
    return link_dicts(without_gil([&] { return merge(handle.store, options); }));
  });
  module.def("merge_forever", [](const StoreHandle& handle, const MergeOptions& options,
                                 const std::function<bool()>& stop) {
    run_without_gil([&] { merge_forever(handle.store, options, {}); }, stop);
  });
  module.def("copy", [](const StoreHandle& source, const StoreHandle& target,
                        const StreamOptions& options) {
    return without_gil([&] { return copy(source.store, target.store, options).sequence; });
  });
  module.def("copy_forever", [](const StoreHandle& source, const StoreHandle& target,
                                const StreamOptions& options, const std::function<bool()>& stop) {
    run_without_gil([&] { copy_forever(source.store, target.store, options, {}); }, stop);
  });
  module.def("forget", [](const StoreHandle& handle, const std::vector<std::string>& names) {
    return without_gil([&] { return forget(handle.store, names); });
  });
  module.def("prune", [](const StoreHandle& handle, const Retention& retention,
                         const StreamOptions& options, bool dry_run) {
    const Pruned pruned =
        without_gil([&] { return prune(handle.store, retention, options, dry_run); });
    return dict_of("oldest", pruned.oldest, "removed", pruned.removed);
  });
}

}  // namespace weightpulse::python
