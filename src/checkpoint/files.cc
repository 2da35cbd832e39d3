#include "checkpoint/files.h"

#include <weightpulse/error.h>

#include <nlohmann/json.hpp>

#include "base/text.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr uint64_t kMaxIndexBytes = 256 << 20;
constexpr std::string_view kIndexEnding = ".safetensors.index.json";

bool stays_inside(const fs::path& name) {
  return !name.empty() && name.is_relative() && name.native().find('\0') == std::string::npos &&
         std::ranges::find(name, "..") == name.end();
}

bool is_training_state(std::string_view name) {
  return name.starts_with("optimizer") || name.starts_with("scheduler") ||
         name.starts_with("rng_state");
}

bool is_other_weights(const fs::path& name) {
  constexpr std::array<std::string_view, 6> kEndings = {".bin", ".ckpt", ".gguf",
                                                        ".h5",  ".pt",   ".pth"};
  return name != "training_args.bin" &&
         std::ranges::count(kEndings, name.extension().native()) != 0;
}

}  // namespace

std::map<std::string, std::string> read_weight_map(const fs::path& index) {
  const auto refuse = [&](std::string_view why) { throw CorruptData(concat(index, " ", why)); };
  std::map<std::string, std::string> shards;
  std::string section;
  std::string tensor;
  bool found = false;
  // Returning false drops each value at once, so no tree is built and repeated names are seen.
  const auto collect = [&](int depth, json::parse_event_t event, json& value) {
    if (event == json::parse_event_t::key)
      (depth == 1 ? section : tensor) = value.get<std::string>();
    if (section != "weight_map" || depth == 0) return depth == 0;
    if (event == json::parse_event_t::key) return true;
    if (depth == 1 && event == json::parse_event_t::object_start) found = true;
    if (depth != 2) return true;
    if (!value.is_string() || !stays_inside(value.get<std::string>())) {
      refuse(concat("does not put tensor ", quote(tensor), " in a file within its folder"));
    }
    if (!shards.emplace(tensor, value.get<std::string>()).second)
      refuse(concat("lists tensor ", quote(tensor), " twice"));
    if (shards.size() > kMaxTensors)
      refuse(concat("passes the limit of ", kMaxTensors, " tensors"));
    return false;
  };
  const Bytes text = read_file(index, kMaxIndexBytes);
  if (is_nested_too_deeply(as_text(text)))
    refuse(concat("is nested too deeply: the limit is ", kMaxNesting, " levels"));
  try {
    std::ignore = json::parse(text, collect);
  } catch (const json::parse_error& error) {
    refuse(concat("is not valid JSON in UTF-8, near byte ", error.byte));
  } catch (const json::out_of_range&) {
    refuse("holds a number that is out of range");
  }
  if (!found) refuse("has no \"weight_map\"");
  return shards;
}

CheckpointFiles::CheckpointFiles(const fs::path& path)
    : path_(path), is_folder_(weightpulse::is_folder(path)) {
  if (is_folder_) {
    open_folder();
  } else if (path.native().ends_with(kIndexEnding)) {
    throw InvalidArgument(concat(path, " is an index of shards; name its folder instead"));
  } else {
    add_shard(path, path.filename());
    take_all_tensors();
  }
  check_limits(schema_);
  ties_ = no_ties(schema_.size());
}

std::unique_ptr<Source::Reader> CheckpointFiles::reader() const {
  return std::make_unique<CopyingReader>(
      [this](const Cell& cell, MutableByteView out) { read(cell.tensor, cell.offset, out); });
}

void CheckpointFiles::read(size_t tensor, uint64_t offset, MutableByteView out) const {
  const Place& place = places_[tensor];
  weight_files_[place.shard].file.read(place.offset + offset, out);
}

void CheckpointFiles::add_shard(const fs::path& path, const std::string& name) {
  File file = File::open(path);
  SafetensorsHeader header = read_safetensors_header(file, concat(path));
  weight_files_.push_back({name, std::move(file), std::move(header)});
}

void CheckpointFiles::take_all_tensors() {
  schema_ = weight_files_[0].header.tensors;
  for (const uint64_t offset : weight_files_[0].header.offsets) places_.push_back({0, offset});
}

void CheckpointFiles::follow_index(const std::string& name) {
  index_name_ = name;
  std::map<std::string, size_t> opened;
  for (const auto& [tensor, shard_name] : read_weight_map(path_ / name)) {
    const auto [shard, is_new] = opened.try_emplace(shard_name, weight_files_.size());
    if (is_new) add_shard(path_ / shard_name, shard_name);
    const SafetensorsHeader& header = weight_files_[shard->second].header;
    const auto found = std::ranges::lower_bound(header.tensors, tensor, {}, &TensorInfo::name);
    if (found == header.tensors.end() || found->name != tensor) {
      throw CorruptData(concat(path_ / name, " puts tensor ", quote(tensor), " in ",
                               quote(shard_name), ", which does not hold it"));
    }
    schema_.push_back(*found);
    places_.push_back({shard->second, header.offsets[found - header.tensors.begin()]});
  }
  // Loaders read whole shards, so leaving out an unlisted tensor would lose part of the model.
  for (const WeightFile& shard : weight_files_) {
    for (const TensorInfo& tensor : shard.header.tensors) {
      if (std::ranges::binary_search(schema_, tensor.name, {}, &TensorInfo::name)) continue;
      throw CorruptData(concat(shard.file.path(), " holds tensor ", quote(tensor.name), ", which ",
                               quote(name), " does not list"));
    }
  }
}

void CheckpointFiles::open_folder() {
  std::vector<std::string> indexes;
  std::vector<std::string> singles;
  std::string other;
  for (const std::string& name : list_folder(path_)) {
    if (name.starts_with('.') || is_training_state(name)) continue;
    if (name.ends_with(kIndexEnding)) indexes.push_back(name);
    if (name.ends_with(".safetensors")) singles.push_back(name);
    if (is_other_weights(name)) other = name;
  }
  // The usual names win, in the order in which transformers tries them.
  const std::string usual_index = concat("model", kIndexEnding);
  if (std::ranges::count(singles, kWeightsName) != 0) {
    singles = {std::string(kWeightsName)};
    indexes.clear();
  } else if (std::ranges::count(indexes, usual_index) != 0) {
    indexes = {usual_index};
  }
  const std::vector<std::string>& candidates = indexes.empty() ? singles : indexes;
  if (candidates.empty() && !other.empty()) {
    // Its reader can tell what the file is.
    read_safetensors_header(File::open(path_ / other), concat(path_ / other));
    throw UnsupportedFormat(concat(path_, " holds ", quote(other),
                                   "; give it the ending .safetensors, or name that file"));
  }
  if (candidates.empty()) throw NotFound(concat(path_, " holds no safetensors file"));
  if (candidates.size() > 1) {
    throw InvalidArgument(concat(path_, " holds both ", quote(candidates[0]), " and ",
                                 quote(candidates[1]), " but no ", usual_index,
                                 "; add that index, or name one file"));
  }
  if (!indexes.empty()) {
    follow_index(indexes[0]);
    return;
  }
  if (singles[0].find("-of-0") != std::string::npos &&
      singles[0].find("-of-00001.") == std::string::npos) {
    throw NotFound(concat(path_, " holds the shard ", quote(singles[0]),
                          " but not the others or their index"));
  }
  add_shard(path_ / singles[0], singles[0]);
  take_all_tensors();
}

}  // namespace weightpulse
