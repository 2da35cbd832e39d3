#pragma once

#include <unistd.h>

#include "stream/fleet/report_checker.h"
#include "stream/publish/baseline.h"
#include "stream/publish/intake.h"
#include "stream/publish/maintenance.h"
#include "stream/publish/upload_queue.h"

namespace weightpulse {

/// Publishes steps to a stream, from one rank or many; every publisher uses this class. It handles
/// resuming (or else publishing an anchor), the upload queue and maintenance. Every rank takes the
/// same path, since each choice rests on an exchange. Threads may share a writer.
class Writer {
 public:
  /// What `publish` does while an earlier step is uploading.
  enum class Backlog : uint8_t {
    kNone,      ///< Waits for the upload to end.
    kOneStep,   ///< Lets one step wait behind the upload.
    kCoalesce,  ///< Replaces any step that is waiting behind the upload.
  };

  Writer(std::shared_ptr<Store> store, std::shared_ptr<Group> group, PublisherOptions options,
         Backlog backlog, std::unique_ptr<Baseline> baseline);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  /// Logs any step that is abandoned, since no caller is left to throw an error to.
  ~Writer();

  /// A forked child has none of the threads that the destructor waits for.
  bool in_forked_child() const { return process_ != ::getpid(); }
  /// Null except on rank 0. The writer's owner may use the committer only before the first
  /// step.
  Committer* committer() { return committer_ ? &*committer_ : nullptr; }
  const Schema& found_tensors() const { return found_tensors_; }
  void describe(ModelDescription model);

  /// A failure of `make_share` is thrown on every rank. `make_share` is skipped if the last step
  /// was routine (see `is_routine`) and had the same `identity`, as `identity_of` gives it.
  Published publish(const std::function<Share(const Cast&)>& make_share, int64_t step,
                    const PublishOptions& options, Bytes identity = {});
  Published publish_streaming(const std::function<void(Intake&)>& fill, int64_t step,
                              const PublishOptions& options);
  std::optional<Version> flush();
  uint64_t backlog() const;

  // These two functions are in wait_for.cc.
  std::vector<WorkerStatus> workers();
  bool wait_for(uint64_t sequence, std::optional<uint64_t> workers, Seconds timeout);

 private:
  enum class State : uint8_t {
    /// The baseline is unknown, at first and after a failure, until a resume or an anchor.
    kLost,
    kInStep,  ///< The baseline is the version `base_`.
  };
  /// What to wait for, on every rank.
  enum class Goal : uint8_t { kReplaceable, kNoneWaiting, kNoUploads, kNoWork };
  struct RankStatus;
  /// A share that fits the plan, kept for the next step. With 100,000 tensors, making a share costs
  /// more than the step itself.
  struct CachedShare {
    Bytes identity;
    std::unique_ptr<Share> share;
    std::unique_ptr<ShareRanges> ranges = {};
  };

  void start_quantizer();
  void find_tensors();
  void refuse_forked_child() const;
  void call(const std::function<void()>& work);
  /// Whether every rank can go straight to a patch.
  bool is_routine(int64_t step, bool anchor, bool fits_plan);
  Published submit(bool routine, std::string_view metadata,
                   const std::function<std::shared_ptr<Job>()>& draft);

  ReplicaCheck replica_check() const;
  /// Throws BaseMismatch on every rank if the ranks' replicas of a shard differ.
  void check_replicas(const Share& share, const ShardPlan& plan);

  void watch_backlog();
  void note_caught_up();
  UploadQueue::Hold await(Goal goal);
  void meet_ranks();
  /// Call only under a Hold, or a rank that is about to start a step would seem to have ended it.
  std::vector<RankStatus> exchange_status();
  void throw_failed_upload();
  [[noreturn]] void recover();

  std::shared_ptr<Job> resume_else_anchor(const Share& share, int64_t step, bool anchor);
  /// The first job of a stream whose workers have StreamOptions::start_from.
  std::shared_ptr<Job> draft_from_start(ShardPlan plan, const Share& share, int64_t step);
  /// The first job of a stream whose anchor comes later: a patch from the weights to themselves.
  std::shared_ptr<Job> draft_before_anchor(int64_t step, const std::vector<uint64_t>& crcs,
                                           const Digest& digest);
  /// Throws StoreError if this writer's stream has no anchor, and another try does not store one.
  void store_owed_anchor();
  std::optional<Record> refresh();
  /// `draft` compares the step, by way of the Diff that it is given.
  std::shared_ptr<Job> draft_patch(
      const std::function<std::shared_ptr<Job>(const std::shared_ptr<Diff>&)>& draft);
  std::shared_ptr<Job> draft_patch(int64_t step, const Source& after);
  std::shared_ptr<Job> draft_compared(int64_t step, const std::shared_ptr<Diff>& diff,
                                      bool is_deferred);
  /// Whether a patch's coding is left to the background. Collective.
  bool defers_patch(bool uses_gpus);
  /// The job is deferred, and so encodes on its own thread, if `digest` is given.
  std::shared_ptr<Job> draft_anchor(Group& group, std::shared_ptr<const Source> weights,
                                    const Job::Label& anchor, const std::optional<Digest>& digest,
                                    Priority* ahead = nullptr);
  /// A deferred anchor of the baseline, which is `version`, that gives way to the steps after it.
  std::shared_ptr<Job> draft_anchor_behind(Group& group, const Version& version);
  /// The baseline's source, for a job that ends before the baseline moves on.
  std::shared_ptr<const Source> borrow_baseline() const;
  Job::Label label(uint64_t sequence, int64_t step, bool is_anchor) const;

  /// Several ranks upload on threads even in the foreground, so that keepalive exchanges can go on.
  bool is_on_threads() const { return background_ || rank_count_ > 1; }
  void advance(Job& job);
  void upload(Job& job);
  void start_anchor(Group& group);

  PublisherOptions options_;  ///< Constant but for the cast, which `describe` changes.
  const std::vector<std::string> own_keep_ = options_.cast.keep;
  std::shared_ptr<const ModelDescription> model_;
  std::optional<Quantizer> quantizer_;
  Schema found_tensors_;
  const Backlog backlog_;
  const int process_ = ::getpid();
  const std::shared_ptr<Group> group_;
  size_t rank_count_ = 0;
  bool background_ = false;
  Mutex calls_;
  Priority steps_;
  std::optional<StreamContext> context_;
  /// Belongs to the uploader's thread while the queue is busy.
  std::optional<Committer> committer_;
  std::optional<ReportChecker> report_checker_;  ///< Set only on rank 0.
  std::unique_ptr<Baseline> baseline_;
  std::optional<CachedShare> cached_;
  std::vector<uint32_t> last_counts_;  ///< See Diff::Options.
  State state_ = State::kLost;
  Version base_;
  int64_t last_step_ = 0;
  /// Maintenance needs an anchor. That takes all ranks, so the uploader leaves it to the next call.
  std::atomic<bool> anchor_due_ = false;
  OutageLog backlog_log_;
  std::optional<Maintenance> maintenance_;
  /// Points into `queue_owner_`. The uploader uses the queue until the queue's destructor has
  /// ended, by which time `queue_owner_` is already empty.
  UploadQueue* queue_ = nullptr;
  std::optional<UploadQueue> queue_owner_;
  std::optional<Task> backlog_alarm_;
};

}  // namespace weightpulse
