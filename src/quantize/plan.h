#pragma once

#include <variant>

#include "kernels/matrix.h"
#include "recipe/recipe.h"
#include "tensor/share.h"

namespace weightpulse {

/// What this rank holds of one of the trainer's tensors.
struct Input {
  std::shared_ptr<const Share> share;
  size_t index;

  const TensorInfo& whole() const { return share->wholes()[index]; }
  uint64_t offset() const { return share->offset(index); }
  uint64_t size() const { return share->size(index); }
};

/// A matrix within an Input. `matrix.data` is not set.
struct NamedMatrix {
  std::string name;  ///< Of the weights, as the rollout checkpoint would have them unquantised.
  kernels::Matrix matrix;
  uint64_t start;  ///< The byte of the input at which the rows that are held start.
};

/// What this rank holds of one published tensor.
struct Output {
  /// The input itself, in the output's dtype.
  struct Copied {};
  /// One part of some of the input's matrices, end to end.
  struct Coded {
    kernels::Part part;
    size_t first;
    size_t count;
  };
  /// The global scale of the input's matrix with this index.
  struct Global {
    size_t matrix;
  };

  TensorInfo whole;
  uint64_t offset;
  uint64_t size;
  std::variant<Copied, Coded, Global, Bytes> content;
};

/// What one of the trainer's tensors becomes.
struct TensorPlan {
  Input input;
  std::vector<NamedMatrix> matrices = {};
  std::vector<Output> outputs = {};
};

/// Decides what each tensor becomes, by a recipe and what is known of the model.
class Planner {
 public:
  Planner(Recipe recipe, Cast cast, std::shared_ptr<const ModelDescription> model);

  /// Learns from `tensor` and earlier ones whether fused experts lie transposed.
  void note(const TensorInfo& tensor);
  /// Whether `plan` has to see another tensor first.
  bool lacks_orientation(const TensorInfo& tensor);
  /// Throws InvalidArgument, or SchemaMismatch if the rollout checkpoint has other tensors.
  TensorPlan plan(Input input);
  /// Throws as `plan` does, for faults that show only in all the `published` tensors of a step.
  void check_step(const Schema& published) const;

 private:
  const Scheme* scheme_for(const TensorInfo& tensor);
  const Scheme* choose_scheme(const TensorInfo& tensor) const;
  void plan_copy(TensorPlan& plan) const;
  void plan_matrix(TensorPlan& plan, const Scheme& scheme) const;
  void plan_experts(TensorPlan& plan, const Scheme& scheme) const;
  /// `published` has the shape of one matrix, or of all the experts' matrices.
  kernels::Matrix matrix_for(const TensorInfo& given, const TensorInfo& published,
                             const Scheme& scheme) const;
  /// Adds the tensors that stand for `published`, whose held matrices start at `first`.
  void add_outputs(TensorPlan& plan, const TensorInfo& published, const Scheme& scheme,
                   size_t first, uint64_t earlier_matrices) const;

  Recipe owner_;
  const RecipeDetails& recipe_;
  Cast cast_;
  std::shared_ptr<const ModelDescription> model_;
  std::map<std::string, const Scheme*> schemes_;  ///< By tensor name. Patterns are slow.
  std::map<std::string, TensorInfo> fused_;       ///< The fused experts seen so far, by name.
  std::map<std::string, bool> transposed_;        ///< By the last word of a name, and a shape.
};

kernels::Number number_of(DType dtype);

}  // namespace weightpulse
