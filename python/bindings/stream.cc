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

MergeOptions merge_options_of(const nb::dict& options) {
  return {field<std::vector<uint64_t>>(options, "spans"), field<bool>(options, "anchor"),
          stream_options_of(options)};
}

}  // namespace

nb::dict to_dict(const Version& version) {
  return dict_of("sequence", version.sequence, "digest", version.digest.hex(), "step", version.step,
                 "time", version.time);
}

std::optional<nb::dict> to_dict(const std::optional<Version>& version) {
  return version ? std::optional(to_dict(*version)) : std::nullopt;
}

StreamOptions stream_options_of(const nb::dict& options) {
  using Path = std::filesystem::path;
  return {field<std::optional<Path>>(options, "sign_key").value_or(Path()),
          field<std::vector<Path>>(options, "trust"),
          field<std::optional<Path>>(options, "secret").value_or(Path()),
          field<std::optional<std::string>>(options, "stream_id").value_or(""),
          field<std::function<void(const std::string&)>>(options, "warn"),
          execution_of(options)};
}

Retention retention_of(const nb::dict& options) {
  return {field<uint64_t>(options, "versions"), field<uint64_t>(options, "anchors"),
          Seconds(field<double>(options, "grace"))};
}

void bind_stream(nb::module_& module) {
  module.def("keygen", &keygen);
  module.def("inspect", [](const StoreHandle& handle, const nb::dict& options, bool thorough) {
    const StreamOptions parsed = stream_options_of(options);
    const StreamInfo info = released(
        [&] { return thorough ? verify(handle.store, parsed) : inspect(handle.store, parsed); });
    nb::list versions;
    for (const Version& version : info.versions) versions.append(to_dict(version));
    nb::list tensors;
    for (const TensorInfo& tensor : info.tensors) tensors.append(to_dict(tensor));
    return dict_of("id", info.id, "tensors", tensors, "versions", versions, "links",
                   link_dicts(info.links), "dense_bytes", info.dense_bytes, "join_bytes",
                   info.join_bytes, "is_signed", info.is_signed, "is_encrypted", info.is_encrypted);
  });
  module.def("merge", [](const StoreHandle& handle, const nb::dict& options) {
    const MergeOptions parsed = merge_options_of(options);
    return link_dicts(released([&] { return merge(handle.store, parsed); }));
  });
  module.def("merge_forever", [](const StoreHandle& handle, const nb::dict& options,
                                 const std::function<bool()>& stop) {
    const MergeOptions parsed = merge_options_of(options);
    run_released([&] { merge_forever(handle.store, parsed, {}); }, stop);
  });
  module.def("prune", [](const StoreHandle& handle, const nb::dict& retention,
                         const nb::dict& options, bool dry_run) {
    const Retention kept = retention_of(retention);
    const StreamOptions parsed = stream_options_of(options);
    const Pruned pruned = released([&] { return prune(handle.store, kept, parsed, dry_run); });
    return dict_of("oldest", pruned.oldest, "removed", pruned.removed);
  });
}

}  // namespace weightpulse::python
