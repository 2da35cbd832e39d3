#pragma once

#include "patch/diff.h"
#include "stream/publish/shard_plan.h"
#include "tensor/spooled_source.h"

namespace weightpulse {

/// Takes a step a few tensors or shards at a time.
class StepIntake : public Intake, public ShardIntake {
 public:
  void add(const Weights& tensors) final;
  void add(const std::vector<Shard>& shards) final;

 protected:
  explicit StepIntake(const PublisherOptions& options) : options_(options) {}
  ~StepIntake() = default;
  virtual void take(const Share& share) = 0;
  /// Sees each tensor as it was given, before any cast.
  virtual void note(const TensorInfo& /*given*/) {}

  const PublisherOptions& options_;
};

/// Keeps a copy of every tensor, for a step that cannot be compared as it arrives.
class CopyingIntake final : public StepIntake {
 public:
  explicit CopyingIntake(const PublisherOptions& options) : StepIntake(options) {}
  std::optional<Digest> base() const override { return std::nullopt; }
  void add_changes(const std::string& name, std::span<const int64_t> positions,
                   ByteView values) override;

  /// Throws InvalidArgument if a scale was rounded before its quantised tensor could mark it.
  Share finish();

 private:
  void take(const Share& share) override;
  void note(const TensorInfo& given) override { given_.push_back(given); }

  std::vector<TensorInfo> given_;
  SpooledSource copy_;
  /// Each tensor's whole, offset and GPU.
  std::map<std::string, std::tuple<TensorInfo, uint64_t, Gpu*>> places_;
};

/// Compares each tensor with the snapshot as it arrives.
class ComparingIntake final : public StepIntake {
 public:
  /// `snapshot` holds this rank's ranges of `plan`. The last published step has the digest `base`,
  /// and is `snapshot` with `waiting` written. That is null if those edits are not at hand.
  ComparingIntake(const PublisherOptions& options, const ShardPlan& plan, const Source& snapshot,
                  Diff& diff, const Edits* waiting, const Digest& base);
  std::optional<Digest> base() const override;
  void add_changes(const std::string& name, std::span<const int64_t> positions,
                   ByteView values) override;

  /// Throws SchemaMismatch if a tensor has not come, and Conflict if tensors that the plan ties
  /// have come to differ.
  void finish() const;

 private:
  void take(const Share& share) override;
  size_t claim(const TensorInfo& tensor) const;

  const ShardPlan& plan_;
  const Source& snapshot_;
  Diff& diff_;
  const Edits* waiting_;
  Digest base_;
  std::vector<bool> is_awaited_;
  /// The CRCs that ranges must have, from tied tensors that came without their first.
  std::vector<std::tuple<size_t, size_t, uint64_t>> twin_crcs_;  ///< A twin, a range and a CRC.
};

}  // namespace weightpulse
