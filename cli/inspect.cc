#include <ctime>
#include <iomanip>

#include "arguments.h"
#include "reports.h"

namespace weightpulse::cli {
namespace {

/// For each tensor, adds a line to `text` and an entry to `data`. `bytes_of` gives a tensor's size.
void list_tensors(const std::vector<TensorInfo>& tensors,
                  const std::function<uint64_t(size_t)>& bytes_of, Json& data, std::string& text,
                  const Checkpoint* checkpoint = nullptr) {
  data["tensors"] = Json::array();
  for (size_t t = 0; t < tensors.size(); ++t) {
    const TensorInfo& tensor = tensors[t];
    data["tensors"].push_back({{"name", tensor.name},
                               {"dtype", to_string(tensor.dtype)},
                               {"shape", tensor.shape},
                               {"bytes", bytes_of(t)}});
    const std::string size = human_bytes(bytes_of(t));
    text += "\n" + std::string(10 - size.size(), ' ') + size + "  " + printable(tensor.name) +
            "  " + std::string(to_string(tensor.dtype)) + Json(tensor.shape).dump();
    if (checkpoint == nullptr || checkpoint->stored_type(t) == to_string(tensor.dtype)) continue;
    data["tensors"].back()["stored_type"] = checkpoint->stored_type(t);
    text += " of " + std::string(checkpoint->stored_type(t));
  }
}

void inspect_patch(const Patch& patch, Console& console) {
  Json data = json_of(patch);
  std::string text = text_of(patch);
  if (const auto base = patch.base())
    text += "\ncodec   " + std::string(to_string(patch.codec())) + "\nbase    " + base->hex();
  text += "\ntarget  " + patch.target().hex();
  list_tensors(patch.tensors(), [&](size_t t) { return patch.tensor_bytes(t); }, data, text);
  console.result(data, text);
}

void inspect_checkpoint(const Checkpoint& checkpoint, Console& console) {
  const std::vector<TensorInfo>& tensors = checkpoint.tensors();
  uint64_t bytes = 0;
  uint64_t elements = 0;
  for (const TensorInfo& tensor : tensors) {
    bytes += tensor.bytes();
    elements += tensor.elements();
  }
  Json data = {{"kind", "checkpoint"}, {"bytes", bytes}, {"elements", elements}};
  std::string text = "checkpoint of " + human_bytes(bytes) + ", " + std::to_string(elements) +
                     " elements in " + std::to_string(tensors.size()) + " tensors";
  list_tensors(tensors, [&](size_t t) { return tensors[t].bytes(); }, data, text, &checkpoint);
  console.result(data, text);
}

/// The time at which a version was published, and its metadata.
std::string text_of_origin(const Version& version) {
  const auto seconds = static_cast<std::time_t>(std::clamp(version.time, 0.0, 1e11));
  std::tm time = {};
  std::ostringstream out;
  out << "; " << std::put_time(::gmtime_r(&seconds, &time), "%F %T UTC");
  if (!version.metadata.empty()) out << "; " << printable(Json::parse(version.metadata).dump());
  return out.str();
}

void inspect_stream(const StreamInfo& stream, bool all, Console& console) {
  constexpr size_t kFew = 10;
  std::string text = "stream " + printable(stream.id) + (stream.is_signed ? ", signed" : "") +
                     (stream.is_encrypted ? ", encrypted" : "") + "; the weights take " +
                     human_bytes(stream.dense_bytes) + ", and a new worker downloads " +
                     human_bytes(stream.join_bytes);
  if (!stream.start_from.empty()) text += "\nit starts from " + printable(stream.start_from);
  const size_t count = stream.versions.size();
  const size_t hidden = all || !console.is_for_a_person() ? 0 : count - std::min(count, kFew);
  if (hidden != 0) text += "\n" + std::to_string(hidden) + " earlier versions; --all shows them";
  for (const Version& version : std::span(stream.versions).subspan(hidden)) {
    text += "\n" + text_of(version);
    std::string separator = ": ";
    for (const Link& link :
         std::ranges::equal_range(stream.links, version.sequence, {}, &Link::end)) {
      text += std::exchange(separator, "; ") + text_of(link);
    }
    text += text_of_origin(version);
  }
  for (const auto& [name, version] : stream.tags)
    text += "\ntag " + name + ": " + text_of(version) + text_of_origin(version);
  console.result(json_of(stream), text);
}

}  // namespace

void define_inspect(Command& command) {
  auto& given = command.state<StreamArguments>();
  command.required("TARGET", given.url, "A patch, a checkpoint or the URL of a stream");
  auto& all = command.state<bool>();
  command.flag("--all", all, "List every version, also on a terminal");
  given.attach_reader(command);
  command.run = [&given, &all, &console = command.console()] {
    if (Internal::is_stream(given.url)) {
      inspect_stream(inspect(given.open(), given.options(console)), all, console);
    } else if (Patch::is_patch_file(given.url)) {
      inspect_patch(Patch::open(given.url), console);
    } else {
      inspect_checkpoint(Checkpoint::open(given.url), console);
    }
  };
}

}  // namespace weightpulse::cli
