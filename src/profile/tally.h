#pragma once

#include <weightpulse/profile.h>

#include <map>
#include <mutex>

#include "profile/cell_meter.h"

namespace weightpulse {

/// Throws InvalidArgument for options that are out of range.
void check_profile_options(const ProfileOptions& options);

/// Counts of exponent fields, for each dtype.
using ExponentCounts = std::map<DType, kernels::ByteCounts>;

/// One step, added up over its cells. Any number of threads may `add` at once.
class StepTally {
 public:
  /// `schema` and `cells` must outlive the StepTally.
  StepTally(const Schema& schema, const std::vector<Cell>& cells, size_t gaps);
  void add(size_t cell, const CellStep& step);

 private:
  friend class Tally;
  const Schema& schema_;
  const std::vector<Cell>& cells_;
  size_t gaps_;
  std::mutex mutex_;
  std::vector<std::array<CellStep::Stored, 2>> stored_;
  std::vector<uint64_t> remainders_;
  std::vector<uint64_t> changed_;  ///< Changed elements, at index `tensor * gaps_ + gap - 1`.
  ExponentCounts left_;
  ExponentCounts entered_;
  std::array<uint64_t, 32> step_sizes_ = {};
};

/// Makes a Profile of steps that are added in order.
class Tally {
 public:
  Tally(const Schema& schema, Ties ties, const ProfileOptions& options, std::string first_label);

  const Schema& schema() const { return schema_; }
  const std::vector<Cell>& cells() const { return cells_; }
  size_t steps() const { return profile_.steps.size(); }
  /// Takes the exponents of one cell of the first weights, from any thread, before any `add`.
  void add_start(const Cell& cell, const kernels::ByteCounts& exponents);
  /// Returns the digest of the step's weights.
  Digest add(const StepTally& step, std::string label, std::optional<double> gradient_density = {});
  Profile finish() const;

 private:
  Schema schema_;
  Ties ties_;
  std::vector<Cell> cells_;
  Profile profile_;
  std::mutex mutex_;
  ExponentCounts held_;
  std::map<int, Profile::Exponent> exponents_;
};

}  // namespace weightpulse
