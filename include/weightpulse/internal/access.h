#pragma once

#include <weightpulse/broadcaster.h>
#include <weightpulse/internal/mirror.h>
#include <weightpulse/placement.h>
#include <weightpulse/profile.h>
#include <weightpulse/publisher.h>

/// What only the CLI and the Python bindings need. This folder is not installed, and may change in
/// any release.
namespace weightpulse {

enum class LayerKind : uint8_t { kLinear, kHead, kEmbedding, kFusedExperts, kOther };

/// A description of a model in memory, beyond its tensors.
struct ModelDescription {
  struct Layer {
    LayerKind kind;
    std::string name;      ///< In memory.
    bool is_tied = false;  ///< The checkpoint leaves the layer's matrix out.
  };

  /// Config files by name. These override `PublisherOptions::files`, or the stream's own files.
  std::map<std::string, Bytes> files = {};
  /// Patterns that take the place of `Cast::keep`.
  std::vector<std::string> keep = {};
  /// Where the checkpoint's tensors lie within the model's, as JSON that docs/format.md describes.
  std::string views = {};
  /// Tensors whose replicas may differ between ranks. The lowest rank's replica is published.
  std::vector<std::string> buffers = {};
  /// By the name of their matrix in the checkpoint. Only a recipe needs them.
  std::map<std::string, Layer> layers = {};
};

/// How the ranks turn their boxes of one tensor into whole rows, which are shards.
struct Resharding {
  /// A piece of a box that goes to `rank`, or a piece of the rows that comes from `rank`.
  struct Transfer {
    unsigned rank;
    size_t box;                    ///< An index into the sender's placements.
    std::vector<uint64_t> offset;  ///< Within that placement, or within the receiver's rows.
    std::vector<uint64_t> shape;
  };

  TensorInfo tensor;
  bool needs_all_to_all = false;  ///< Otherwise, one rank only copies between its own tensors.
  uint64_t first_row = 0;
  uint64_t rows = 0;                 ///< How many rows this rank ends up with.
  std::vector<Transfer> sends = {};  ///< By rank, and in the order of that rank's `receives`.
  std::vector<Transfer> receives = {};
};

/// The digest of weights that are given a few tensors at a time, each tensor once.
class RunningDigest {
 public:
  void add(const Weights& weights, const Cast& cast);
  Digest digest() const;

 private:
  std::map<std::string, std::pair<TensorInfo, uint64_t>> crcs_;
};

struct Internal {
  /// Takes `text` as a step if it is a number, and otherwise as a tag.
  static VersionSelector parse_version_name(const std::string& text);
  /// Whether `target` names a stream, rather than a patch or a checkpoint.
  static bool is_stream(const std::string& target);

  /// The description holds for the steps that follow.
  static void describe(Publisher& publisher, ModelDescription model);
  static void describe(Profiler& profiler, ModelDescription model);
  /// `asked`, or by default the cast to the dtype of the recipe's rollout checkpoint.
  static Cast cast_for(const Recipe& recipe, Cast asked);
  /// Both are empty unless the recipe is a rollout checkpoint.
  static const std::filesystem::path& rollout_folder(const Recipe& recipe);
  static const std::vector<TensorInfo>& rollout_tensors(const Recipe& recipe);
  /// The stream's tensors when the publisher started; none if the stream was empty.
  static const std::vector<TensorInfo>& found_tensors(const Publisher& publisher);
  /// Every rank calls this within Group::together. Each placement must lie within its tensor, must
  /// not be empty and must have no `tensor_shape`. A placement with no memory is already published.
  /// The result has each tensor that some rank holds in any form other than one run of elements.
  /// Throws unless the boxes cover each tensor, and any replicas are equal after `compare_as`.
  static std::vector<Resharding> plan_resharding(Group& group, const Weights& tensors,
                                                 const std::optional<Cast>& compare_as,
                                                 const Execution& execution = {});

  /// A subscriber that patches `mirror`. `weights` may list tensors that the mirror is known to
  /// have, which are then checked at once.
  static Subscriber mirrored(std::shared_ptr<Store> store, std::shared_ptr<Mirror> mirror,
                             SubscriberOptions options = {}, MutableWeights weights = {});
  /// Ends any download that `fetch` has left running, as the destructor does. Reports end too,
  /// until the next fetch.
  static void stop_download(Subscriber& subscriber);
  static void stop_download(EngineSubscriber& subscriber);
  static void stop_download(PlacedSubscriber& subscriber);

  static Broadcast send(Broadcaster& broadcaster, const Weights& weights,
                        const DiffOptions& options, const std::string& views);
  static Broadcast receive(Broadcaster& broadcaster, Mirror& weights, const Execution& execution);
};

}  // namespace weightpulse
