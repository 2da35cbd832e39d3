#pragma once

#include <map>

#include "checkpoint/safetensors.h"
#include "tensor/source.h"

namespace weightpulse {

inline constexpr std::string_view kWeightsName = "model.safetensors";

/// The open safetensors files of a checkpoint, as one Source.
class CheckpointFiles final : public Source {
 public:
  struct WeightFile {
    std::string name;  ///< Within the folder.
    File file;
    SafetensorsHeader header;
  };
  struct Place {
    size_t shard;
    uint64_t offset;
  };

  explicit CheckpointFiles(const fs::path& path);
  std::unique_ptr<Reader> reader() const override;
  void read(size_t tensor, uint64_t offset, MutableByteView out) const;

  const fs::path& path() const { return path_; }
  bool is_folder() const { return is_folder_; }
  /// The file that maps tensors to shards, if there is one.
  const std::optional<std::string>& index_name() const { return index_name_; }
  const std::vector<WeightFile>& weight_files() const { return weight_files_; }
  /// Where each tensor of the schema lies.
  const std::vector<Place>& places() const { return places_; }

 private:
  void add_shard(const fs::path& path, const std::string& name);
  void take_all_tensors();
  void follow_index(const std::string& name);
  void open_folder();

  fs::path path_;
  bool is_folder_;
  std::optional<std::string> index_name_;
  std::vector<WeightFile> weight_files_;
  std::vector<Place> places_;
};

/// The names of the shards that an index file lists, for each tensor.
std::map<std::string, std::string> read_weight_map(const fs::path& index);

}  // namespace weightpulse
