#pragma once

#include <weightpulse/checkpoint.h>
#include <weightpulse/fleet.h>
#include <weightpulse/group.h>
#include <weightpulse/recipe.h>

namespace weightpulse {

class PendingSize;

#pragma GCC visibility push(default)

struct PublisherOptions {
  Codec codec = Codec::kRelative;
  Cast cast = {};
  /// A folder whose config and tokenizer files travel with the stream. So do the tensors of its
  /// checkpoint that the trainer never loaded, such as draft layers.
  std::filesystem::path files = {};
  /// Uploads on a background thread, and a new stream's first anchor behind the patches. By
  /// default, true unless the store is local.
  std::optional<bool> background = {};
  /// If true, `publish` waits when uploads fall behind. If false, waiting steps become one patch.
  bool keep_every_step = true;
  /// std::nullopt keeps every version. The default uses the retention that the stream remembers.
  std::optional<Retention> retention = Retention();
  /// Promises that nobody else publishes, so that a store needs no create-only writes.
  bool single_writer = false;
  StreamOptions stream = {};
  /// Keeps the snapshot of a CudaDevice's tensors on that GPU, so that only changes leave the GPU.
  /// Otherwise the snapshot lies in the host's pinned memory, and crosses the bus at every step.
  bool diff_on_device = false;
  /// With several ranks, compares replicas at every step, and not only at the first and at anchors.
  bool check_replicas = false;
  /// Publishes the quantised checkpoint that this recipe makes of the weights. A rollout checkpoint
  /// also gives the defaults for `cast` and `files`.
  std::optional<Recipe> quantize = {};
};

struct PublishOptions {
  /// Sends all the weights, which is also how a stream changes its set of tensors.
  bool anchor = false;
  /// Up to 4,096 bytes of JSON to keep as Version::metadata. Of several ranks, rank 0's is kept.
  std::string metadata = {};
};

/// One rank's share of a tensor: contiguous bytes of the tensor, which may be none or all.
struct Shard {
  TensorInfo info;  ///< Describes the whole tensor.
  uint64_t offset = 0;
  ByteView data;
  std::shared_ptr<Device> device = {};  ///< Where `data` lies. Null for the host.
};

/// The size of a patch or anchor. Converting to a number waits for any coding that is still going
/// on in the background. The number is 0 if the coding fails or a later step replaces this step,
/// and also while another rank's share is over 30 s late.
class ByteCount {
 public:
  /// For the library's own use.
  explicit ByteCount(std::shared_ptr<PendingSize> source) : source_(std::move(source)) {}

  ByteCount(uint64_t bytes = 0) : bytes_(bytes) {}
  operator uint64_t() const;
  /// Whether converting to a number would return without waiting.
  bool is_known() const;

 private:
  uint64_t bytes_ = 0;
  std::shared_ptr<PendingSize> source_;
};

struct Published {
  /// The version that this step gets, unless a later step replaces it in the upload queue.
  uint64_t sequence = 0;
  int64_t step = 0;
  Digest digest;
  bool is_anchor = false;
  ByteCount bytes = 0;
  uint64_t dense_bytes = 0;
  uint64_t changed = 0;
  uint64_t elements = 0;
  /// Where the call's time went. `wait`: waiting for earlier steps. `encode`: comparing, and any
  /// coding that is not left to the background. `upload`: any upload in the foreground.
  Seconds wait{0};
  Seconds encode{0};
  Seconds upload{0};
};

/// Takes one step's tensors a few at a time, in any order. Each tensor must be added exactly once.
class Intake {
 public:
  /// Both overloads return once they are done with the caller's memory. Only tensors that are added
  /// in the same call can be tied.
  virtual void add(const Weights& tensors) = 0;
  void add(const std::vector<Shard>& shards);

 protected:
  ~Intake() = default;
};

/// The trainer's end of a stream. A publisher holds one snapshot of the weights, after the cast. If
/// the stream has versions, the publisher carries on from the newest, whatever step it is given.
/// Threads may share a publisher, but a forked child may not use it.
class Publisher {
 public:
  explicit Publisher(std::shared_ptr<Store> store, const PublisherOptions& options = {});
  Publisher(Publisher&&) noexcept;
  Publisher& operator=(Publisher&&) noexcept;
  /// Abandons what is still uploading, and logs the step that is lost; call `flush` first.
  ~Publisher();

  /// Returns once it is done with the caller's memory. A failed background upload is thrown by the
  /// next `publish` or `flush`. After any failure, the next call builds on what was really
  /// committed. Conflict means that another publisher won.
  Published publish(const Weights& weights, int64_t step, const PublishOptions& options = {});
  /// Streaming publish, for weights that never all exist at once: `fill` adds them to the Intake.
  /// If `fill` throws, nothing is published. A first step, an anchor and a step after a failure use
  /// a temporary file.
  Published publish(const std::function<void(Intake&)>& fill, int64_t step,
                    const PublishOptions& options = {});

  /// Waits for every upload, and returns the newest version.
  std::optional<Version> flush();

  /// The workers that have reported, including dead ones that are not forgotten.
  std::vector<WorkerStatus> workers();
  /// Whether at least `workers` workers hold `sequence` or a newer version within `timeout`. By
  /// default, waits for all listed workers, dead ones too, and for at least one. Only a worker that
  /// reports this publisher's digest counts. Throws a failed upload, as `flush` does, and Conflict
  /// once another publisher has taken over the stream.
  bool wait_for(uint64_t sequence, std::optional<uint64_t> workers = {},
                Seconds timeout = Seconds::max());
  /// How many steps have been published, but are not committed yet.
  uint64_t backlog() const;

 private:
  Publisher(std::shared_ptr<Store> store, std::shared_ptr<Group> group,
            const PublisherOptions& options);

  class Impl;
  friend class ShardedPublisher;
  friend struct Internal;
  struct Delete {
    void operator()(Impl* impl) const;
  };
  std::unique_ptr<Impl, Delete> impl_;
};

/// Publishes one checkpoint with no snapshot in memory. The previous version is rebuilt from the
/// store. If `base` is an earlier version, rebuilding starts there, and downloads no anchor.
Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options = {}, const PublishOptions& step_options = {},
                  const std::optional<Checkpoint>& base = {});

#pragma GCC visibility pop

}  // namespace weightpulse
