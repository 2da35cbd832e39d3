#pragma once

#include <weightpulse/checkpoint.h>
#include <weightpulse/fleet.h>
#include <weightpulse/group.h>

namespace weightpulse {

class PendingSize;

#pragma GCC visibility push(default)

struct PublisherOptions {
  Codec codec = Codec::kRelative;
  Cast cast = {};
  /// A folder whose config and tokenizer files travel with the stream.
  std::filesystem::path files = {};
  /// Uploads behind the caller's back. By default, unless the store is local.
  std::optional<bool> background = {};
  /// When uploads fall behind, `publish` waits. With false, waiting steps become one patch.
  bool keep_every_step = true;
  /// Empty keeps every version. The default keeps to what the stream remembers.
  std::optional<Retention> retention = Retention();
  /// Promises that nobody else publishes, so that a store needs no create-only writes.
  bool single_writer = false;
  StreamOptions stream = {};
  /// Keeps the snapshot of a CudaDevice's tensors on that GPU, so that only changes leave it.
  /// Otherwise it lies in the host's pinned memory, and crosses the bus at every step.
  bool diff_on_device = false;
  /// With several ranks, compares replicas at every step, and not only at the first and at anchors.
  bool check_replicas = false;
};

struct PublishOptions {
  /// Sends all the weights, which is also how a stream changes its set of tensors.
  bool anchor = false;
  /// Up to 4,096 bytes of JSON to keep as Version::metadata. Of several ranks, rank 0's is kept.
  std::string metadata = {};
};

/// One rank's share of a tensor: contiguous bytes of the tensor, which may be none or all.
struct Shard {
  TensorInfo info;  ///< Of the whole tensor.
  uint64_t offset = 0;
  ByteView data;
  std::shared_ptr<Device> device = {};  ///< Where `data` lies. Null for the host.
};

/// The size of a patch or anchor. It converts to a number, and that waits for any coding that is
/// still going on in the background. It is 0 if the coding fails or a later step overtakes it, and
/// while another rank's share is over 30 s late.
class ByteCount {
 public:
  /// For the library's own use.
  explicit ByteCount(std::shared_ptr<PendingSize> source) : source_(std::move(source)) {}

  ByteCount(uint64_t bytes = 0) : bytes_(bytes) {}
  operator uint64_t() const;
  /// Whether converting it would return at once.
  bool is_known() const;

 private:
  uint64_t bytes_ = 0;
  std::shared_ptr<PendingSize> source_;
};

struct Published {
  /// The version that this step gets, unless a later step takes its place while it waits.
  uint64_t sequence = 0;
  int64_t step = 0;
  Digest digest;
  bool is_anchor = false;
  ByteCount bytes = 0;
  uint64_t dense_bytes = 0;
  uint64_t changed = 0;
  uint64_t elements = 0;
  /// The call's time: waiting for earlier steps, comparing with any coding that is not left to the
  /// background, and any upload in the foreground.
  Seconds wait{0};
  Seconds encode{0};
  Seconds upload{0};
};

/// Takes one step's tensors a few at a time, in any order. Each must come exactly once.
class Intake {
 public:
  /// Both return once they are done with the memory. Only tensors that come together can be tied.
  virtual void add(const Weights& tensors) = 0;
  void add(const std::vector<Shard>& shards);

 protected:
  ~Intake() = default;
};

/// The trainer's end of a stream. It holds one snapshot of the weights at the wire dtype.
/// On a stream that has versions, it carries on from the newest, whatever step it is given.
/// Threads may share it, but a forked child may not use it.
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
  /// The same for weights that are never all at hand: `fill` passes them in. If `fill` throws,
  /// nothing is published. A first step, an anchor and a step after a failure use a temporary file.
  Published publish(const std::function<void(Intake&)>& fill, int64_t step,
                    const PublishOptions& options = {});

  /// Waits for every upload, and returns the newest version.
  std::optional<Version> flush();

  /// The workers that have reported within the last 30 s.
  std::vector<WorkerStatus> workers();
  /// Whether that many `workers` hold `sequence` or a newer version within `timeout`. By default
  /// all that report must, and at least one. Only a worker that reports this publisher's digest
  /// counts. Throws a failed upload, as `flush` does, and Conflict once the stream is another's.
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
/// store, starting from `base` if that is an earlier version, which saves downloading an anchor.
Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options = {}, const PublishOptions& step_options = {},
                  const std::optional<Checkpoint>& base = {});

#pragma GCC visibility pop

}  // namespace weightpulse
