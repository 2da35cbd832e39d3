#include "checkpoint/save.h"

#include <map>
#include <nlohmann/json.hpp>

#include "base/text.h"
#include "patch/encode.h"

namespace weightpulse {
namespace {

struct Destination {
  const PendingFile* file;
  uint64_t offset;
};

/// Sends each tensor to all of its destinations. Files have no ties, so tied tensors are repeated.
void write_tensors(const PatchedSource& source,
                   const std::multimap<size_t, Destination>& destinations,
                   const Execution& execution) {
  std::multimap<size_t, Destination> by_first;
  for (const auto& [tensor, destination] : destinations)
    by_first.emplace(source.ties()[tensor], destination);
  source.prove(execution, "writing", [&](const Cell& cell, ByteView bytes) {
    for (auto [to, end] = by_first.equal_range(cell.tensor); to != end; ++to) {
      const uint64_t offset = to->second.offset + cell.offset;
      to->second.file->write(offset, bytes);
      if (bytes.size() >= kCellBytes / 4) to->second.file->write_back(offset, bytes.size());
    }
  });
}

}  // namespace

std::vector<PendingFile> write_safetensors(const PatchedSource& source, const fs::path& path,
                                           const Execution& execution, std::string_view tag) {
  const std::vector<SafetensorsHeader> headers = make_safetensors_headers(source.schema());
  const bool is_sharded = headers.size() > 1;
  if (is_sharded && tag.empty()) {
    throw InvalidArgument(
        concat(source.schema().size(), " tensors are more than one safetensors file can list"));
  }
  std::vector<PendingFile> files;
  files.reserve(headers.size() + 1);
  std::multimap<size_t, Destination> destinations;
  nlohmann::json index = {{"metadata", nlohmann::json::object()}};
  for (const SafetensorsHeader& header : headers) {
    const std::string shard =
        concat(path.stem().native(), "-", tag, "-", files.size() + 1, ".safetensors");
    const PendingFile& file = files.emplace_back(is_sharded ? path.parent_path() / shard : path);
    file.write(0, header.raw);
    for (size_t t = 0; t < header.offsets.size(); ++t) {
      destinations.emplace(destinations.size(), Destination{&file, header.offsets[t]});
      if (is_sharded) index["weight_map"][header.tensors[t].name] = shard;
    }
  }
  write_tensors(source, destinations, execution);
  if (is_sharded)
    files.emplace_back(path.native() + ".index.json").write(0, as_bytes(index.dump()));
  return files;
}

void write_like(const CheckpointFiles& model, const PatchedSource& source,
                const std::function<fs::path(const std::string&)>& path_of,
                const Execution& execution) {
  const Schema& schema = source.schema();
  check_same_schema(schema, "the patch", model.schema(), "these weights");
  std::vector<PendingFile> files;
  files.reserve(model.weight_files().size());
  std::multimap<size_t, Destination> destinations;
  for (const CheckpointFiles::WeightFile& shard : model.weight_files()) {
    const PendingFile& file = files.emplace_back(path_of(shard.name));
    file.write(0, shard.header.raw);
    // A second copy of a tensor in another shard is brought up to date too.
    for (size_t i = 0; i < shard.header.tensors.size(); ++i) {
      const TensorInfo& tensor = shard.header.tensors[i];
      const auto found = std::ranges::lower_bound(schema, tensor.name, {}, &TensorInfo::name);
      check_same_schema({*found}, "the index", {tensor}, shard.name);
      destinations.emplace(found - schema.begin(), Destination{&file, shard.header.offsets[i]});
    }
  }
  write_tensors(source, destinations, execution);
  for (PendingFile& file : files) file.replace();
}

void write_patch_file(const Source* before, const Source& after, Codec codec, const fs::path& path,
                      const Execution& execution) {
  PendingFile file(path);
  uint64_t size = 0;
  write_patch(before, after, codec, execution,
              [&](ByteView bytes) { file.write(std::exchange(size, size + bytes.size()), bytes); });
  file.replace();
}

}  // namespace weightpulse
