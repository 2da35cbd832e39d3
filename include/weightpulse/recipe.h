#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

namespace weightpulse {

struct RecipeDetails;

#pragma GCC visibility push(default)

/// How weights become an FP8 or 4-bit checkpoint; see docs/quantization.md. Cheap to copy, and safe
/// to share between threads. Both functions throw InvalidArgument for a recipe that is not wholly
/// supported.
class Recipe {
 public:
  /// Opens the folder of a rollout checkpoint, or a file with the JSON that `parse` takes.
  static Recipe open(const std::filesystem::path& path);
  /// Takes a Hugging Face `quantization_config`, or a model's config that has one.
  static Recipe parse(std::string_view json);

  /// For the library's own use.
  const RecipeDetails& details() const { return *details_; }

 private:
  std::shared_ptr<const RecipeDetails> details_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
