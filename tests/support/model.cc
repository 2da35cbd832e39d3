#include "support/model.h"

#include "base/buffer.h"
#include "base/crypto.h"
#include "base/text.h"
#include "kernels/kernels.h"

namespace weightpulse::test {

Bytes& Model::add(const std::string& name, DType dtype, const std::vector<uint64_t>& shape) {
  tensors[name] = {dtype, shape, Bytes(TensorInfo{name, dtype, shape}.bytes())};
  return tensors[name].bytes;
}

MutableWeights Model::target() {
  MutableWeights weights;
  for (auto& [name, tensor] : tensors)
    weights.push_back({{name, tensor.dtype, tensor.shape}, tensor.bytes});
  return weights;
}

Weights Model::view() const { return read_only(const_cast<Model*>(this)->target()); }

void PrintTo(const Model& model, std::ostream* out) {
  *out << "weights " << digest(model.view()).hex();
}

Model scrambled(Model model, uint64_t seed) {
  Random random(seed);
  for (auto& [name, tensor] : model.tensors) tensor.bytes = noise(tensor.bytes.size(), random);
  return model;
}

Trainer::Trainer(size_t elements, uint64_t seed)
    : random_(seed), master_(elements), steps_(2 * elements) {
  std::normal_distribution<float> normal;
  for (float& weight : master_) weight = 0.02F * normal(random_);
  for (float& step : steps_) step = 2.4e-7F * normal(random_);
  model_.add("layer.weight", DType::kBF16, {elements / 100, 100});
  model_.add("frozen", DType::kF32, {16}) = noise(64, random_);
  round();
}

const Model& Trainer::step() {
  const size_t shift = random_() % master_.size();
  for (size_t i = 0; i < master_.size(); ++i) master_[i] += steps_[shift + i];
  round();
  return model_;
}

void Trainer::round() {
  kernels::active().to_bf16(reinterpret_cast<const uint8_t*>(master_.data()), master_.size(),
                            model_["layer.weight"].data());
}

TemporaryFolder::TemporaryFolder(const std::filesystem::path& parent)
    : path_(parent / ("weightpulse-test-" + to_hex(random_bytes(8)))) {
  std::filesystem::create_directory(path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string error_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const Error& error) {
    return concat(to_string(error.kind()), ": ", error.what());
  }
  return "no error";
}

}  // namespace weightpulse::test
