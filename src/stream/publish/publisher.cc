#include <unistd.h>
#include <weightpulse/publisher.h>

#include <atomic>
#include <future>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"
#include "patch/snapshot.h"
#include "stream/publish/committer.h"
#include "stream/publish/intake.h"
#include "stream/read/route_finder.h"

namespace weightpulse {

/// At most one step is uploading and one is waiting. The snapshot holds the version that the
/// waiting step builds on, so a newer step replaces the waiting one by the very same diff, and
/// what is sent then spans both. The snapshot advances when a step starts to upload, and goes back
/// if that fails.
///
/// The caller and the uploader both read the snapshot. Only the uploader edits it, never while the
/// caller is `encoding_`; the caller replaces it, and uses the writer, only while all is idle.
class Publisher::Impl {
 public:
  Impl(std::shared_ptr<Store> store, PublisherOptions options)
      : options_(std::move(options)),
        writer_(std::move(store), options_),
        sequence_(newest_sequence()) {
    if (sequence_ != 0) writer_.doubt_join_cost();
    if (options_.background.value_or(!context().store().is_local()))
      uploader_ = std::thread([this] { upload_forever(); });
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    stopping_ = true;
    changed_.notify_all();
    if (uploader_.joinable()) uploader_.join();
    if (upkeep_.valid()) upkeep_.wait();
  }

  bool in_forked_child() const { return process_ != ::getpid(); }

  Published publish(const Weights& weights, int64_t step, bool anchor) {
    const auto call = enter();
    const MemorySource given(weights);
    return publish(CastSource(given, options_.cast), step, anchor);
  }

  Published publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor) {
    const auto call = enter();
    if (anchor || !in_step_) {
      CopyingIntake intake(options_);
      fill(intake);
      return publish(intake.finish(), step, anchor);
    }
    return submit(true, [&] {
      const Edits none;
      ComparingIntake intake(options_, snapshot_->source(), waiting_ ? waiting_->edits : none,
                             waiting_ ? waiting_->draft.summary.digest : digest_);
      fill(intake);
      return draft_patch(
          step, [&](const Sink& sink, Edits& edits) { return intake.finish(sink, edits); });
    });
  }

  std::optional<Version> flush() {
    const auto call = enter();
    std::unique_lock lock(mutex_);
    wait_until(changed_, lock, [&] { return idle() && !upkeep_running(); });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    const std::optional<Record>& head = writer_.head();
    return head ? std::optional(head->version) : std::nullopt;
  }

 private:
  struct Job {
    Draft draft;
    Edits edits;
  };

  Published publish(const Source& source, int64_t step, bool anchor) {
    const bool routine =
        !anchor && in_step_ && snapshot_->source().schema() == source.schema() &&
        common_ties(snapshot_->source().ties(), source.ties()) == snapshot_->source().ties();
    return submit(routine, [&] {
      if (!routine && (anchor || !rebase(source))) return draft_anchor(source, step);
      return draft_patch(step, [&](const Sink& sink, Edits& edits) {
        return write_patch(&snapshot_->source(), source, options_.codec, context().execution(),
                           sink, &edits);
      });
    });
  }

  /// Drafts a step once the snapshot is free, and queues it. One that is not `routine` also waits
  /// for all uploads, and may then replace the snapshot.
  Published submit(bool routine, const std::function<std::unique_ptr<Job>()>& draft) {
    std::unique_lock lock(mutex_);
    wait_until(changed_, lock, [&] {
      if (!routine) return idle();
      return !editing_ &&
             !(waiting_ && (options_.keep_every_step || waiting_->draft.summary.is_anchor));
    });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    encoding_ = true;
    lock.unlock();

    std::unique_ptr<Job> job;
    std::exception_ptr failure;
    try {
      job = draft();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    encoding_ = false;
    changed_.notify_all();
    // The upload that this step builds on may have failed meanwhile, and be going back.
    changed_.wait(lock, [&] { return !editing_; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    if (failure) std::rethrow_exception(failure);
    Published published = job->draft.summary;
    published.sequence = sequence_ + 1;
    waiting_ = std::move(job);
    if (!uploader_.joinable()) upload_waiting(lock);
    changed_.notify_all();
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
    return published;
  }

  const StreamContext& context() const { return writer_.context(); }
  bool idle() const { return !waiting_ && !uploading_; }
  bool upkeep_running() const {
    return upkeep_.valid() && upkeep_.wait_for(Seconds(0)) != std::future_status::ready;
  }
  uint64_t newest_sequence() const {
    const std::optional<Record>& head = writer_.head();
    return head ? head->version.sequence : 0;
  }

  std::unique_lock<std::timed_mutex> enter() {
    if (in_forked_child())
      throw InvalidArgument("a Publisher cannot be used after a fork; create one in this process");
    return acquire(calls_);
  }

  void refresh() {
    in_step_ = false;
    writer_.refresh();
    sequence_ = newest_sequence();
  }

  /// Brings the snapshot to the stream's newest version, after a start or a failure. Starting from
  /// the trainer's own weights, one that resumed from a recent step downloads only a few patches.
  /// Returns false if only an anchor will do.
  bool rebase(const Source& source) {
    refresh();
    const std::optional<Record>& head = writer_.head();
    if (!head) return false;
    const Execution& execution = context().execution();
    try {
      writer_.check_schema(source.schema());
      if (!snapshot_ || snapshot_->source().schema() != source.schema()) {
        snapshot_.reset();
        snapshot_ = std::make_unique<Snapshot>(source, source.ties(), execution);
      }
      untie(source.ties());
      const std::vector<Patch> patches =
          RouteFinder(context(), *head).fetch(scan(snapshot_->source(), execution), head->version);
      if (!patches.empty()) {
        untie(patches.back().container().index().ties);
        prepare(patches, snapshot_->weights(), execution).commit();
      }
    } catch (const Error& error) {
      if (!is_bad_data(error)) throw;
      context().warn(concat(error.what(), "; publishing an anchor instead of a patch"));
      return false;
    }
    digest_ = head->version.digest;
    in_step_ = true;
    return true;
  }

  /// Gives their own memory to tensors that `ties` does not tie.
  void untie(const Ties& ties) {
    const Ties common = common_ties(snapshot_->source().ties(), ties);
    if (common == snapshot_->source().ties()) return;
    snapshot_ = std::make_unique<Snapshot>(snapshot_->source(), common, context().execution());
  }

  std::unique_ptr<Job> draft_anchor(const Source& source, int64_t step) {
    refresh();
    snapshot_.reset();
    snapshot_ = std::make_unique<Snapshot>(source, source.ties(), context().execution());
    auto job = std::make_unique<Job>(
        Job{Draft(context(), options_.codec, nullptr, snapshot_->source(), step), {}});
    in_step_ = true;
    return job;
  }

  std::unique_ptr<Job> draft_patch(int64_t step,
                                   const std::function<Index(const Sink&, Edits&)>& write) {
    try {
      Edits edits;
      Draft draft(context(), step, [&](const Sink& sink) { return write(sink, edits); });
      if (draft.base != digest_)
        throw Conflict("the weights changed while they were being published; nothing was sent");
      return std::make_unique<Job>(Job{std::move(draft), std::move(edits)});
    } catch (const Conflict&) {
      // The snapshot may be at fault, so the next call checks it.
      in_step_ = false;
      throw;
    }
  }

  /// Swaps the edits of `job` with the snapshot. Called and returns with the lock held.
  void edit_snapshot(std::unique_lock<std::mutex>& lock, Job& job) {
    editing_ = true;
    changed_.wait(lock, [&] { return !encoding_; });
    lock.unlock();
    snapshot_->swap_with(job.edits, context().execution());
    lock.lock();
    editing_ = false;
    changed_.notify_all();
  }

  /// Called and returns with the lock held. Leaves any failure in `error_`.
  void upload_waiting(std::unique_lock<std::mutex>& lock) {
    const std::unique_ptr<Job> job = std::move(waiting_);
    uploading_ = true;
    digest_ = job->draft.summary.digest;
    ++sequence_;
    edit_snapshot(lock, *job);
    lock.unlock();
    bool committed = false;
    std::exception_ptr failure;
    try {
      writer_.commit(job->draft);
      committed = true;
      job->edits = {};
      start_upkeep();
    } catch (...) {
      failure = std::current_exception();
    }
    lock.lock();
    if (!committed) {
      edit_snapshot(lock, *job);
      in_step_ = false;
      waiting_.reset();
    }
    error_ = failure;
    uploading_ = false;
    changed_.notify_all();
  }

  /// In the background an anchor uploads beside the patches, which would otherwise wait for it.
  void start_upkeep() {
    if (upkeep_running()) return;
    std::function<void()> task = writer_.plan_upkeep(snapshot_->source());
    if (!task) return;
    if (!uploader_.joinable()) {
      task();
      return;
    }
    auto running = std::async(std::launch::async, [this, task = std::move(task)]() mutable {
      const InterruptScope scope([this] { throw_if_stopping(); });
      std::exchange(task, {})();
    });
    const std::scoped_lock lock(mutex_);
    upkeep_ = std::move(running);
  }

  void throw_if_stopping() const {
    if (stopping_) throw Cancelled("the publisher was closed");
  }

  void upload_forever() {
    const InterruptScope scope([this] { throw_if_stopping(); });
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (changed_.wait_for(lock, kInterruptPeriod, [&] { return waiting_ && !encoding_; }))
        upload_waiting(lock);
    }
  }

  const PublisherOptions options_;
  const int process_ = ::getpid();
  Committer writer_;
  std::unique_ptr<Snapshot> snapshot_;
  Digest digest_;                      ///< Of the snapshot.
  uint64_t sequence_;                  ///< Of the snapshot.
  std::atomic<bool> in_step_ = false;  ///< Those two can be trusted.

  std::timed_mutex calls_;
  std::mutex mutex_;  ///< Guards all from here to the future.
  std::condition_variable changed_;
  std::unique_ptr<Job> waiting_;
  bool uploading_ = false;
  bool encoding_ = false;
  bool editing_ = false;
  std::exception_ptr error_;
  std::future<void> upkeep_;
  std::atomic<bool> stopping_ = false;
  std::thread uploader_;
};

void Publisher::Delete::operator()(Impl* impl) const {
  // A forked child has none of the threads that the destructor waits for.
  if (!impl->in_forked_child()) delete impl;
}

Publisher::Publisher(std::shared_ptr<Store> store, PublisherOptions options)
    : impl_(new Impl(std::move(store), std::move(options))) {}
Publisher::Publisher(Publisher&&) noexcept = default;
Publisher& Publisher::operator=(Publisher&&) noexcept = default;
Publisher::~Publisher() = default;

Published Publisher::publish(const Weights& weights, int64_t step, bool anchor) {
  return impl_->publish(weights, step, anchor);
}

Published Publisher::publish(const std::function<void(Intake&)>& fill, int64_t step, bool anchor) {
  return impl_->publish(fill, step, anchor);
}

std::optional<Version> Publisher::flush() { return impl_->flush(); }

}  // namespace weightpulse
