#pragma once

#include <weightpulse/checkpoint.h>
#include <weightpulse/recipe.h>
#include <weightpulse/stream.h>

namespace weightpulse {

#pragma GCC visibility push(default)

struct ProfileOptions {
  Cast cast = {};
  /// Each step is compared with up to this many earlier steps: 1 to 32.
  unsigned max_gap = 32;
  /// Stands for the size of an update, since Adam moves a weight by about its learning rate.
  double learning_rate = 1e-6;
  /// The report gives the bandwidth at which `step_time` is the share `utilisation` of the time for
  /// a step plus its transfer.
  Seconds step_time{50};
  double utilisation = 0.9;
  Execution execution = {};
  /// Views the weights as a publisher with this recipe would. A stream takes none.
  std::optional<Recipe> quantize = {};
};

/// How sparse a run's updates are. Every count is exact, and compares bits: a value that has
/// returned to its old bits is unchanged.
struct Profile {
  struct Step {
    /// Where labels read "step 70" and "step 80", the reports count ten steps between the two.
    std::string label;
    /// Entry k - 1 counts the elements that differ from k steps before. Empty for the first step.
    std::vector<uint64_t> changed = {};
    uint64_t relative_bytes = 0;  ///< The size of the patch from the step before.
    uint64_t absolute_bytes = 0;
    std::optional<double> gradient_density = {};
  };
  /// A set of tensors. Entry k - 1 of `changed` is summed over all pairs of steps that are k apart.
  struct Group {
    std::string name;
    uint64_t elements = 0;
    std::vector<uint64_t> changed = {};
  };
  /// The floats whose magnitude before a step was from 2^exponent up to twice that. Both counts are
  /// summed over the steps.
  struct Exponent {
    int exponent = 0;
    uint64_t elements = 0;
    uint64_t changed = 0;
  };

  ProfileOptions options;
  uint64_t elements = 0;  ///< Tied tensors count once.
  uint64_t dense_bytes = 0;
  std::vector<Step> steps;
  std::vector<Group> tensors;
  std::vector<Group> layers;
  std::vector<Group> kinds;
  std::vector<Exponent> exponents;
  /// Entry i counts the floats that moved by 2^i to 2^(i+1) - 1 representable values in one step.
  std::vector<uint64_t> step_sizes;
  /// The share of the last step's floats that are too large for a single update of
  /// `options.learning_rate` to change.
  double too_large = 0;
};

/// Profiles two or more checkpoints in natural order, so checkpoint-9 precedes checkpoint-10. Each
/// checkpoint is read once, a piece at a time. Throws SchemaMismatch.
Profile profile(std::vector<std::filesystem::path> checkpoints, const ProfileOptions& options = {});

/// Profiles the retained versions of a stream, since the stream's set of tensors last changed.
Profile profile(const std::shared_ptr<Store>& store, const ProfileOptions& options = {},
                const StreamOptions& stream = {});
/// Profiles two or more `versions` of a stream, in the order given.
Profile profile_versions(const std::shared_ptr<Store>& store,
                         const std::vector<VersionSelector>& versions,
                         const ProfileOptions& options = {}, const StreamOptions& stream = {});

/// Profiles a live run. It holds one snapshot, and keeps the changes of the last `max_gap` steps,
/// in temporary files where they are large. Threads may share it.
class Profiler {
 public:
  explicit Profiler(ProfileOptions options = {});
  Profiler(Profiler&&) noexcept;
  Profiler& operator=(Profiler&&) noexcept;
  ~Profiler();

  /// A call that fails adds nothing.
  void add(const Weights& weights, std::string label, std::optional<double> gradient_density = {});
  /// Throws InvalidArgument before the second `add`.
  Profile profile() const;

 private:
  class Impl;
  friend struct Internal;
  std::unique_ptr<Impl> impl_;
};

/// A few lines for a terminal, ending in a verdict.
std::string to_text(const Profile& profile);
/// The profile as a single line of JSON.
std::string to_json(const Profile& profile);
/// Writes one self-contained page, whole or not at all.
void write_html(const Profile& profile, const std::filesystem::path& path);

#pragma GCC visibility pop

}  // namespace weightpulse
