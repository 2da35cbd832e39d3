#pragma once

#include <weightpulse/engine.h>
#include <weightpulse/group.h>

namespace weightpulse {

#pragma GCC visibility push(default)

/// How one rank holds a stream's tensors. Together, the ranks must account for all of each tensor.
struct Placements {
  std::vector<Placement> boxes;
  /// Tensors that the model does not need.
  std::vector<std::string> unused = {};
  /// Set if the boxes are unverified and the model implements `load`. Nothing is written through a
  /// box until the box is proved to hold what the model's own loader put there. The lists below
  /// must be empty unless this is set.
  bool needs_proof = false;
  /// Tensors whose memory cannot be read. `load` can write them without the other tensors.
  std::vector<std::string> transformed = {};
  /// Tensors that only a complete `load` can write.
  std::vector<std::string> rearranged = {};
  /// Tensors of `started_from` that the model holds, and that the stream lacks.
  std::vector<std::string> frozen = {};
  /// For each layer that `build` can make, the tensors that it is made from. A layer is built
  /// aside if one of its tensors has no box, or has a box that fails its proof.
  std::vector<std::vector<std::string>> layers = {};
  /// Whether the model has been updated since it loaded `started_from`.
  bool was_updated = false;
};

/// A second instance of a layer, as the model's own code made it, and where the first one lies.
struct Shadow {
  Weights built = {};
  std::vector<Placement> live = {};  ///< For each of `built`, a box of the same name and shape.
  std::shared_ptr<void> owner = {};  ///< Keeps the memory of `built` alive.
};

/// One rank of a model that fuses, shards or rearranges its weights.
class PlacedModel {
 public:
  using Read = std::function<TensorChanges(const std::string& name)>;

  virtual ~PlacedModel() = default;

  /// Returns this rank's placements, whose memory must stay valid until the next call.
  /// `started_from` lists the tensors of the checkpoint PlacedOptions::started_from, if set.
  virtual Placements place(const std::vector<TensorInfo>& tensors,
                           const std::vector<TensorInfo>& started_from) = 0;
  /// Whether `place` must be called again.
  virtual bool has_moved() { return false; }
  /// Builds one of Placements::layers aside, while the model is in use. `read` returns a whole
  /// tensor by name.
  virtual Shadow build(size_t layer, const Read& read);
  /// Loads tensors with the model's own loader. `read` returns a whole tensor by name.
  virtual void load(const std::vector<std::string>& names, const Read& read, bool is_complete);
  /// Called at the end of each commit that was not a complete load, to recompute whatever the model
  /// derives from its weights.
  virtual void refresh() {}
};

struct PlacedOptions {
  /// As in EngineOptions. If it is empty and a host copy is needed, the subscriber makes one in
  /// /dev/shm or among the temporary files, and removes it at the end.
  std::filesystem::path host_copy = {};
  /// The checkpoint that the model was loaded from. With it, the placements are proved without
  /// downloading an anchor.
  std::filesystem::path started_from = {};
  SubscriberOptions subscriber = {};
  /// Names or glob patterns of tensors that the stream may lack, and that then keep their values.
  /// Those that the stream carries as untrained, with the same checksum, need not be named.
  std::vector<std::string> frozen = {};
};

/// What is known of each tensor of the stream, over all ranks.
struct Proof {
  std::vector<std::string>
      proved;  ///< The model's real bytes match the version's, or its shadow's.
  std::vector<std::string> reloaded;  ///< The bytes given to the loader matched the checksum.
  std::vector<std::string> unused;
  /// The stream lacks these tensors, so they still have the values that the model started with.
  std::vector<std::string> frozen = {};
};

/// A version that is downloaded, decoded and proved, but not yet written.
class [[nodiscard]] PlacedUpdate {
 public:
  const Synced& info() const;
  /// Whether the model already holds the version, so that `commit` needs no pause.
  bool is_empty() const;
  /// Whether `commit` has the model load every tensor, in place of writing only the changes.
  bool is_complete() const;

  /// Every rank calls this, while the model is not in use. Throws Conflict, writing nothing, unless
  /// this is the update that was fetched last. After any other failure no rank holds a version.
  /// Throws UnsupportedFormat if the model's loader lays tensors out differently than at start-up.
  void commit() const;

 private:
  friend class PlacedSubscriber;
  struct State;
  std::shared_ptr<State> state_;
};

/// The worker's end of a stream, for a model in any layout, over any number of ranks. Writes only
/// the changes, and proves the model's own memory: each rank hashes its boxes, and the hashes must
/// combine into each tensor's checksum. Every rank makes the same calls, and a call that fails on
/// one rank fails on all. One thread at a time may use the subscriber.
class PlacedSubscriber {
 public:
  PlacedSubscriber(std::shared_ptr<Store> store, std::shared_ptr<PlacedModel> model,
                   PlacedOptions options = {},
                   std::shared_ptr<Group> group = std::make_shared<Group>());

  /// As EngineSubscriber::fetch, but a named version always gives an update. The call reads all of
  /// the model, which may stay in use, and the update repairs any damage.
  std::optional<PlacedUpdate> fetch(Seconds timeout = Seconds(0),
                                    const VersionSelector& version = {}, bool complete = false);
  /// Reads all of the model. Throws BaseMismatch unless the model holds `version()`.
  Proof prove();
  /// The version that was last committed. Empty at first, and once the model is found altered.
  std::optional<Version> version() const;

 private:
  class Impl;
  friend PlacedUpdate;
  friend struct Internal;
  std::shared_ptr<Impl> impl_;
};

#pragma GCC visibility pop

}  // namespace weightpulse
