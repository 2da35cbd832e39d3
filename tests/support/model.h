#pragma once

#include <gmock/gmock.h>
#include <weightpulse/weightpulse.h>

#include <map>

#include "support/noise.h"

namespace weightpulse::test {

/// Weights that own their bytes.
struct Model {
  struct Owned {
    DType dtype;
    std::vector<uint64_t> shape;
    Bytes bytes;
    bool operator==(const Owned&) const = default;
  };
  std::map<std::string, Owned> tensors;

  /// Adds a tensor of zeros.
  Bytes& add(const std::string& name, DType dtype, const std::vector<uint64_t>& shape);
  Bytes& operator[](const std::string& name) { return tensors.at(name).bytes; }
  MutableWeights target();
  Weights view() const;
  bool operator==(const Model&) const = default;
};

/// Keeps a failure from printing megabytes.
void PrintTo(const Model& model, std::ostream* out);  // NOLINT(readability-identifier-naming)

/// Overwrites every byte with noise.
Model scrambled(Model model, uint64_t seed);

/// Synthetic training: FP32 master weights that take small normal steps, seen as BF16.
class Trainer {
 public:
  explicit Trainer(size_t elements = 20'000, uint64_t seed = 1);
  /// About 1% of the elements change.
  const Model& step();
  const Model& model() const { return model_; }

 private:
  void round();

  Random random_;
  std::vector<float> master_;
  std::vector<float> steps_;
  Model model_;
};

/// A folder that is removed afterwards.
class TemporaryFolder {
 public:
  explicit TemporaryFolder(
      const std::filesystem::path& parent = std::filesystem::temp_directory_path());
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// "Kind: message" for what `body` throws, or "no error".
std::string error_of(const std::function<void()>& body);

}  // namespace weightpulse::test

#define EXPECT_ERROR(statement, pattern)                                 \
  EXPECT_THAT(::weightpulse::test::error_of([&] { (void)(statement); }), \
              ::testing::ContainsRegex(pattern))
