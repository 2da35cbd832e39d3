#pragma once

#include <weightpulse/publisher.h>

#include "patch/join.h"
#include "tensor/spooled_source.h"

namespace weightpulse {

/// Keeps a copy of every tensor, for a step that cannot be compared as it arrives.
class CopyingIntake final : public Intake {
 public:
  explicit CopyingIntake(const PublisherOptions& options) : options_(options) {}
  void add(const Weights& tensors) override;
  std::optional<Digest> base() const override { return std::nullopt; }
  void add_changes(const std::string& name, std::span<const int64_t> positions,
                   ByteView values) override;

  /// The weights, at the wire dtype.
  const Source& finish();

 private:
  const PublisherOptions& options_;
  SpooledSource copy_;
};

/// Encodes each tensor against the snapshot as it arrives, and keeps only the result.
class ComparingIntake final : public Intake {
 public:
  /// The last published step has the digest `base`, and is `snapshot` with `waiting` written.
  ComparingIntake(const PublisherOptions& options, const Source& snapshot, const Edits& waiting,
                  const Digest& base);
  void add(const Weights& tensors) override;
  std::optional<Digest> base() const override { return base_; }
  void add_changes(const std::string& name, std::span<const int64_t> positions,
                   ByteView values) override;

  /// Writes the patch from the snapshot. Throws SchemaMismatch if a tensor has not come, and
  /// Conflict if tensors that the snapshot ties have come to differ.
  Index finish(const Sink& sink, Edits& edits);

 private:
  size_t claim(const TensorInfo& tensor);
  /// `places` holds the snapshot's number for each tensor of `source`.
  void encode(const Source& source, const std::vector<size_t>& places);

  const PublisherOptions& options_;
  const Source& snapshot_;
  const Edits& waiting_;
  Digest base_;
  std::vector<bool> claimed_;
  std::map<size_t, uint64_t> twin_crcs_;  ///< Of tied tensors that came without their first.
  Spool segments_;
  std::vector<Part> parts_;
  std::vector<uint64_t> starts_;  ///< Of each part in `segments_`.
  Edits edits_;
};

}  // namespace weightpulse
