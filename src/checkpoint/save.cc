#include "checkpoint/save.h"

#include <iomanip>
#include <map>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "patch/encode.h"

namespace weightpulse {
namespace {

using nlohmann::json;

void plan_model(FilePlan& plan, const std::string& name, const Schema& tensors,
                const Metadata& metadata) {
  const std::string subfolder = subfolder_of(name);
  std::vector<FileHeader> headers = make_safetensors_headers(tensors, metadata);
  plan.weights_names.push_back(name);
  if (headers.size() == 1) {
    plan.files.push_back({name, subfolder, std::move(headers.front())});
    return;
  }
  json index = {{"metadata", json::object()}};
  for (size_t i = 0; i < headers.size(); ++i) {
    const std::string shard =
        concat(fs::path(name).stem().native(), std::setfill('0'), "-", std::setw(5), i + 1, "-of-",
               std::setw(5), headers.size(), ".safetensors");
    for (const TensorInfo& tensor : headers[i].tensors) index["weight_map"][tensor.name] = shard;
    plan.files.push_back({subfolder + shard, subfolder, std::move(headers[i])});
  }
  const std::string text = index.dump();
  plan.indexes[name + ".index.json"].assign(text.begin(), text.end());
}

/// Writes a cell by cloning its pages from the `held` files. Returns false, having written nothing,
/// if the cell cannot be cloned.
bool clone_cell(const CheckpointFiles& held, const Cell& cell, ByteView bytes, const File& to,
                const FilePlace& place) {
  const auto [file, old_place] = held.place_of(cell.tensor);
  if (place.extents || old_place != place || bytes.size() < kCellBytes / 4) return false;
  const uint64_t offset = place.offset + cell.offset;
  const size_t head = divide_up(offset, kPageBytes) * kPageBytes - offset;
  const size_t pages = (bytes.size() - head) / kPageBytes * kPageBytes;
  if (!to.clone(held.file(file), offset + head, pages)) return false;
  held.check_unwritten(file);  // The clone must have the bytes that were read and proved.
  to.write(offset, bytes.first(head));
  to.write(offset + head + pages, bytes.subspan(head + pages));
  return true;
}

}  // namespace

FilePlan plan_single_files(const Schema& schema, const std::vector<std::string>& weights_names,
                           const Omitted& omitted, const FilePlan* published) {
  struct Model {
    std::string name;
    Schema tensors = {};
    Omitted omitted = {};
  };
  // Sorted in reverse, so that a nested subfolder is matched before its parent.
  std::map<std::string, Model, std::greater<>> models;
  for (const std::string& name : weights_names) models.insert({subfolder_of(name), {name}});
  models.insert({"", {kWeightsName}});
  for (const TensorInfo& tensor : schema) {
    auto& [subfolder, model] = *std::ranges::find_if(
        models, [&](const auto& each) { return tensor.name.starts_with(each.first); });
    const std::string name = tensor.name.substr(subfolder.size());
    const auto tie = omitted.find(tensor.name);
    if (tie != omitted.end() && subfolder.empty()) {
      model.omitted.insert(*tie);
    } else {
      model.tensors.push_back({name, tensor.dtype, tensor.shape});
    }
  }
  FilePlan plan;
  for (const auto& [subfolder, model] : models | std::views::reverse) {
    if (model.tensors.empty() && !(subfolder.empty() && schema.empty())) continue;
    Metadata metadata = published != nullptr ? published->metadata(subfolder) : Metadata();
    if (!model.omitted.empty()) metadata[kOmittedKey] = json(model.omitted).dump();
    plan_model(plan, model.name, model.tensors, metadata);
  }
  return plan;
}

FilePlan plan_cast(FilePlan plan, const Schema& wire) {
  for (FilePlan::WeightFile& file : plan.files) {
    Schema tensors = file.header.tensors;
    for (TensorInfo& tensor : tensors)
      tensor.dtype = wire[*find_tensor(wire, file.subfolder + tensor.name)].dtype;
    if (tensors != file.header.tensors)
      file.header = make_safetensors_headers(tensors, file.header.metadata).front();
  }
  return plan;
}

Prove prover(const PatchedSource& source, const CheckpointFiles* base, const Execution& execution) {
  return [&, base](const CellWriter& write) {
    source.prove(execution, "writing", [&](const Cell& cell, ByteView bytes) {
      write(cell, bytes, source.keeps(cell) ? base : nullptr);
    });
  };
}

std::vector<PendingFile> write_files(const std::vector<ProvedSource>& sources, const FilePlan& plan,
                                     const std::function<fs::path(const std::string&)>& path_of) {
  struct Destination {
    const PendingFile* file;
    const FilePlace* place;
  };
  std::vector<PendingFile> files;
  files.reserve(plan.files.size() + plan.indexes.size());
  // Tied tensors are read once, and a tensor may stand in two shards.
  std::multimap<std::pair<const Source*, size_t>, Destination> destinations;
  for (const auto& [name, subfolder, header] : plan.files) {
    const PendingFile& file = files.emplace_back(path_of(name));
    file.write(0, header.raw);
    for (size_t i = 0; i < header.tensors.size(); ++i) {
      TensorInfo tensor = header.tensors[i];
      tensor.name.insert(0, subfolder);
      const auto has_tensor = [&](const ProvedSource& each) {
        return find_tensor(each.source.schema(), tensor.name).has_value();
      };
      const Source& source = std::find_if(sources.begin(), sources.end() - 1, has_tensor)->source;
      const std::optional<size_t> t = find_tensor(source.schema(), tensor.name);
      check_same_schema(t ? Schema{source.schema()[*t]} : Schema(), "the model", {tensor}, name);
      destinations.emplace(std::pair(&source, source.ties()[*t]),
                           Destination{&file, &header.places[i]});
    }
  }
  const auto write = [&](const Source* source, const Cell& cell, ByteView bytes,
                         const CheckpointFiles* held) {
    for (auto [to, end] = destinations.equal_range({source, cell.tensor}); to != end; ++to) {
      const PendingFile& file = *to->second.file;
      const FilePlace& place = *to->second.place;
      if (held != nullptr && clone_cell(*held, cell, bytes, file, place)) continue;
      place.check_fits(cell.offset, bytes);
      place.for_each_stretch(cell.offset, cell.size,
                             [&](uint64_t offset, size_t skip, size_t size) {
                               file.write(offset, bytes.subspan(skip, size));
                               if (size >= kCellBytes / 4) file.write_back(offset, size);
                             });
    }
  };
  for (const ProvedSource& each : sources) each.prove(std::bind_front(write, &each.source));
  for (const auto& [name, bytes] : plan.indexes) files.emplace_back(path_of(name)).write(0, bytes);
  return files;
}

FilePlan plan_patched_gguf(const PatchedSource& source, const fs::path& first,
                           const Execution& execution) {
  try {
    return plan_gguf(source, first);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCorruptData || error.kind() == ErrorKind::kUnsupportedFormat)
      source.prove(execution, "verifying");
    throw;
  }
}

std::vector<PendingFile> write_gguf_files(const PatchedSource& source, const CheckpointFiles* base,
                                          const fs::path& first, const Execution& execution) {
  const FilePlan plan = plan_patched_gguf(source, first, execution);
  try {
    return write_files({{source, prover(source, base, execution)}}, plan,
                       [&](const std::string& name) { return first.parent_path() / name; });
  } catch (const CorruptData&) {
    source.prove(execution, "verifying");
    throw;
  }
}

Sink sink_into(const File& file) {
  return Sink([&file, size = uint64_t{0}](ByteView bytes) mutable -> Sink::Copy {
    return [&file, bytes, at = std::exchange(size, size + bytes.size())] { file.write(at, bytes); };
  });
}

void write_patch_file(const Source* before, const Source& after, Codec codec, const fs::path& path,
                      const Execution& execution) {
  PendingFile file(path);
  write_patch(before, after, codec, execution, sink_into(file));
  file.replace();
}

}  // namespace weightpulse
