#include "stream/read/start.h"

#include <weightpulse/internal/access.h>

#include <charconv>

#include "base/text.h"
#include "checkpoint/save.h"
#include "patch/encode.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

/// A checkpoint whose F32 tensors are rounded where a stream has them rounded.
struct FittedCheckpoint {
  FittedCheckpoint(const fs::path& path, const Schema& schema) : files(path) {
    files.fit(
        schema, [](const std::string& /*name*/) { return true; },
        [](const std::string& /*name*/, bool is_only_match) { return is_only_match; });
    Schema wire = files.schema();
    for (TensorInfo& tensor : wire) {
      const DType wanted = schema[find_tensor(schema, tensor.name).value_or(0)].dtype;
      if (tensor.dtype == DType::kF32 && (wanted == DType::kBF16 || wanted == DType::kF16))
        tensor.dtype = wanted;
    }
    check_same_schema(schema, "the stream", wire, concat("the checkpoint ", path));
    rounded = std::make_unique<CastSource>(files, std::move(wire));
  }

  CheckpointFiles files;
  std::unique_ptr<CastSource> rounded;
};

}  // namespace

VersionSelector Internal::parse_version_name(const std::string& text) {
  int64_t step = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), step);
  if (error == std::errc() && end == text.data() + text.size()) return {.step = step};
  return {.tag = text};
}

bool Internal::is_stream(const std::string& target) {
  return target.find("://") != std::string::npos ||
         is_folder(local_path(target) / key_names::kVersions);
}

Start::Start(const StreamContext& context)
    : context_(context), name_(context.options().start_from) {
  std::string url = name_;
  VersionSelector version;
  const size_t at = url.find_last_of("@/");
  // Before the path of an HTTP URL, an @ ends a user's name or password.
  const bool is_of_user = lower_case(url).starts_with("http") && std::ranges::count(url, '/') == 2;
  if (at != std::string::npos && url[at] == '@' && !is_of_user &&
      Internal::is_stream(url.substr(0, at))) {
    version = Internal::parse_version_name(url.substr(at + 1));
    url.resize(at);
  } else if (!Internal::is_stream(url)) {
    return;
  }
  StreamOptions options = context.options();
  options.stream_id = options.start_from = "";
  parent_ = std::make_unique<StreamContext>(open_store(url), options);
  head_ = read_head(*parent_);
  record_ = RouteFinder(*parent_, head_).find(version);
  name_ = concat(parent_->store().name(), "@", version.tag.value_or(concat(record_.version.step)));
}

std::shared_ptr<const Source> Start::checkpoint(const Schema& schema) const {
  const auto fitted = std::make_shared<FittedCheckpoint>(local_path(name_), schema);
  return {fitted, fitted->rounded.get()};
}

std::vector<Patch> Start::patches(const Schema& schema, const Digest& digest) const {
  const std::shared_ptr<const Source> files = parent_ ? nullptr : checkpoint(schema);
  const Digest found = files ? scan(*files, context_.execution()) : record_.version.digest;
  if (found != digest)
    throw BaseMismatch(concat(quote(name_), " has the digest ", short_hex(found)));
  if (!files) {
    RouteFinder routes(*parent_, head_);
    routes.add_tag(record_);
    return routes.fetch(std::nullopt, record_.version);
  }
  const auto anchor = std::make_shared<File>(File::temporary());
  write_patch(nullptr, *files, Codec::kRelative, context_.execution(), sink_into(*anchor));
  return {open_patch(anchor, quote(name_))};
}

}  // namespace weightpulse
