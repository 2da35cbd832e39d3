#pragma once

#include "patch/diff.h"
#include "quantize/quantizer.h"
#include "stream/publish/replica_check.h"
#include "tensor/spooled_source.h"

namespace weightpulse {

/// Takes a step a few tensors or shards at a time.
class StepIntake : public Intake {
 public:
  /// Takes what `filler` adds, quantised if there is a `quantizer`. Collective.
  void fill(const std::function<void(Intake&)>& filler, std::optional<Quantizer>& quantizer,
            Group& group);
  void add(const Weights& tensors) final;

 protected:
  explicit StepIntake(const PublisherOptions& options) : options_(options) {}
  ~StepIntake() = default;
  virtual void take(const Share& share) = 0;
  /// Sees each tensor as it was given, before any cast.
  virtual void note(const TensorInfo& /*given*/) {}

  const PublisherOptions& options_;

 private:
  std::optional<Quantizer::Step> quantizing_;
};

/// Keeps a copy of every tensor, for a step that cannot be compared as it arrives.
class CopyingIntake final : public StepIntake {
 public:
  explicit CopyingIntake(const PublisherOptions& options) : StepIntake(options) {}

  /// Throws InvalidArgument if a scale was rounded because it came apart from its quantised tensor.
  Share finish();

 private:
  void take(const Share& share) override;
  void note(const TensorInfo& given) override { given_.push_back(given); }

  std::vector<TensorInfo> given_;
  SpooledSource copy_;
  /// By name: the whole tensor's dtype and shape, this rank's offset in it, and its GPU.
  std::map<std::string, std::tuple<TensorInfo, uint64_t, Gpu*>> places_;
};

/// Compares each tensor with the snapshot as it arrives.
class ComparingIntake final : public StepIntake {
 public:
  /// `diff` compares with this rank's ranges of `plan`. `replicas`, if given, sees each tensor too.
  ComparingIntake(const PublisherOptions& options, const ShardPlan& plan, Diff& diff,
                  ReplicaCheck* replicas)
      : StepIntake(options),
        plan_(plan),
        diff_(diff),
        replicas_(replicas),
        is_awaited_(plan.is_held) {}

  /// Throws SchemaMismatch if a tensor has not come, and Conflict if tensors that the plan ties
  /// have come to differ.
  void finish() const;

 private:
  void take(const Share& share) override;
  size_t claim(const TensorInfo& tensor) const;

  const ShardPlan& plan_;
  Diff& diff_;
  ReplicaCheck* replicas_;
  std::vector<bool> is_awaited_;
  /// The CRCs that ranges must have, from tensors that came without the tensor they are tied to.
  std::vector<std::tuple<size_t, size_t, uint64_t>> tied_crcs_;  ///< A tied tensor, a range, a CRC.
};

}  // namespace weightpulse
