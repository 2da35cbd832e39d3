#pragma once

#include <weightpulse/checkpoint.h>
#include <weightpulse/fleet.h>

#include <map>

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
};

/// What a model in memory says of itself, beside its tensors.
struct ModelDescription {
  /// Config files by name. They go over `PublisherOptions::files`, or over the stream's own.
  std::map<std::string, Bytes> files = {};
  /// Takes the place of `Cast::keep`.
  std::optional<std::vector<std::string>> keep = {};
  /// Where the tensors lie within the model's own, as JSON that docs/format.md describes. It is
  /// passed to each subscriber's Mirror.
  std::string views = {};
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

  static constexpr auto released_fields() {
    using P = Published;
    return std::tuple(&P::sequence, &P::step, &P::digest, &P::is_anchor, &P::bytes, &P::dense_bytes,
                      &P::changed, &P::elements);
  }
};

/// Takes one step's tensors a few at a time, in any order. Each must come exactly once.
class Intake {
 public:
  /// Returns once it is done with their memory. Only tensors that come together can be tied.
  virtual void add(const Weights& tensors) = 0;

  /// The digest of the last step that was published, if `add_changes` may build on it.
  virtual std::optional<Digest> base() const = 0;
  /// Gives a tensor as its changes since `base`, at the wire dtype and laid out as in
  /// TensorChanges. The digest then covers what they lead to, not the caller's real bytes.
  virtual void add_changes(const std::string& name, std::span<const int64_t> positions,
                           ByteView values) = 0;

 protected:
  ~Intake() = default;
};

/// The trainer's end of a stream. It holds one snapshot of the weights at the wire dtype.
/// On a stream that has versions, it carries on from the newest, whatever step it is given.
/// Threads may share it, but a forked child may not use it.
class Publisher {
 public:
  explicit Publisher(std::shared_ptr<Store> store, PublisherOptions options = {});
  Publisher(Publisher&&) noexcept;
  Publisher& operator=(Publisher&&) noexcept;
  /// Abandons what is still uploading, and logs the step that is lost; call `flush` first.
  ~Publisher();

  /// Returns once it is done with the caller's memory. With `anchor` it sends all the weights,
  /// which is also how a stream changes its set of tensors.
  /// A failed background upload is thrown by the next `publish` or `flush`. After any failure, the
  /// next call builds on what was really committed. Conflict means that another publisher won.
  Published publish(const Weights& weights, int64_t step, bool anchor = false);
  /// The same for weights that are never all at hand: `fill` passes them in. If it throws, nothing
  /// is published. A first step, an anchor and a step after a failure go through a temporary file.
  Published publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor = false);
  /// Both, with up to 4,096 bytes of JSON to keep as Version::metadata.
  Published publish(const Weights& weights, int64_t step, bool anchor, std::string_view metadata);
  Published publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor,
                    std::string_view metadata);

  /// Holds for the steps that follow.
  void describe(ModelDescription model);
  /// The stream's tensors when this publisher started; none if it was empty.
  const std::vector<TensorInfo>& found_tensors() const;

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
  class Impl;
  struct Delete {
    void operator()(Impl* impl) const;
  };
  std::unique_ptr<Impl, Delete> impl_;
};

/// Publishes one checkpoint with no snapshot in memory. The previous version is rebuilt from the
/// store, starting from `base` if that is an earlier version, which saves downloading an anchor.
Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options = {}, bool anchor = false,
                  const std::optional<Checkpoint>& base = {});
/// The same with metadata.
Published publish(const Checkpoint& checkpoint, const std::shared_ptr<Store>& store, int64_t step,
                  const PublisherOptions& options, bool anchor,
                  const std::optional<Checkpoint>& base, std::string_view metadata);

#pragma GCC visibility pop

}  // namespace weightpulse
