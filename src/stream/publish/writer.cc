#include "stream/publish/writer.h"

#include "base/clock.h"
#include "base/text.h"
#include "group/collectives.h"
#include "stream/format/key_names.h"
#include "stream/read/rebuilt.h"
#include "stream/read/start.h"

namespace weightpulse {

struct Writer::RankStatus {
  UploadQueue::Status queue;
  bool is_in_step;
  bool has_maintenance;
  bool anchor_due;

  void write(WireWriter& out) const {
    const Version& version = queue.committed;
    out.fixed(queue.state);
    out.fixed(queue.has_waiting);
    out.fixed(version.sequence);
    out.fixed(version.digest);
    out.fixed(version.step);
    out.fixed(version.time);
    out.sized(as_bytes(version.metadata));
    out.fixed(version.epoch);
    for (const bool flag : {is_in_step, has_maintenance, anchor_due}) out.fixed(flag);
  }
  static RankStatus read(ByteView message) {
    WireReader in(message);
    return {{in.fixed<UploadQueue::State>(),
             in.fixed<bool>(),
             {in.fixed<uint64_t>(), in.fixed<Digest>(), in.fixed<int64_t>(), in.fixed<double>(),
              std::string(as_text(in.sized())), in.fixed<uint64_t>()}},
            in.fixed<bool>(),
            in.fixed<bool>(),
            in.fixed<bool>()};
  }
};

Writer::Writer(std::shared_ptr<Store> store, std::shared_ptr<Group> group, PublisherOptions options,
               Backlog backlog, std::unique_ptr<Baseline> baseline)
    : options_(std::move(options)),
      backlog_(backlog),
      group_(std::move(group)),
      baseline_(std::move(baseline)),
      backlog_log_(options_.stream.warn) {
  if (!group_) throw InvalidArgument("the group is null");
  group_->together([&] {
    context_.emplace(std::move(store), options_.stream);
    start_quantizer();
    background_ = options_.background.value_or(!context_->store().is_local());
    rank_count_ =
        agree(*group_,
              "codec, secret, recipe, start_from, check_replicas, background or coalescing setting",
              [&](WireWriter& out) {
                out.fixed(background_);
                out.fixed(backlog_);
                out.fixed(options_.codec);
                out.fixed(options_.check_replicas);
                out.fixed(options_.stream.start_from.empty());
                if (options_.quantize) out.fixed(sha256(options_.quantize->details().given));
                if (context_->keyring().encrypts())
                  out.fixed(sha256(context_->keyring().derive("ranks", {})));
              });
    run_with_keepalive(*group_, rank_count_, [&] {
      if (group_->rank() == 0) committer_.emplace(*context_, options_);
    });
    if (committer_) report_checker_.emplace(*context_, committer_->id());
    find_tensors();
    maintenance_.emplace(*context_, steps_, is_on_threads());
    queue_ = &queue_owner_.emplace(
        UploadQueue::Actions{.read_head =
                                 [this] {
                                   const std::optional<Bytes> sealed =
                                       get_sealed(*context_, key_names::kHead);
                                   return sealed ? open_head(*context_, *sealed).version.sequence
                                                 : 0;
                                 },
                             .advance =
                                 [this](Job& job) {
                                   if (is_on_threads()) advance(job);
                                 },
                             .upload = [this](Job& job) { upload(job); }},
        is_on_threads());
    if (!committer_ || !committer_->head()) return;
    report_checker_->note_commit(*committer_->head());
    queue_->confirm(committer_->head()->version);
    if (baseline_->is_kept()) committer_->doubt_join_cost();
  });
}

Writer::~Writer() {
  if (!committer_ || queue_ == nullptr || in_forked_child()) return;
  const UploadQueue::Status status = queue_->status();
  if (committer_->owes_anchor()) {
    context_->warn(concat("the publisher ended before an anchor had reached ",
                          context_->store().name(),
                          ", so new workers cannot join; flush it first"));
  }
  if (!status.is_busy() && !status.is_stopped()) return;
  context_->warn(concat("the publisher ended before step ", last_step_, " had reached ",
                        context_->store().name(), ", so that step may be lost; flush it first"));
}

void Writer::start_quantizer() {
  if (options_.quantize)
    quantizer_.emplace(*options_.quantize, options_.cast, model_, context_->execution());
}

void Writer::find_tensors() {
  Buffer<uint8_t> listed;
  run_with_keepalive(*group_, rank_count_, [&] {
    try {
      if (committer_ && committer_->head())
        listed = read_attachment(*context_, committer_->head()->tensors);
    } catch (const Error& error) {
      // If the list of tensors is lost, the next commit stores it again.
      if (!is_bad_data(error)) throw;
    }
  });
  found_tensors_ = decode_schema(group_->exchange(listed).front());
}

void Writer::describe(ModelDescription model) {
  for (const auto& [name, content] : model.files) {
    if (!is_side_file(name)) throw InvalidArgument(concat(quote(name), " cannot be a side file"));
  }
  const auto lock = calls_.acquire();
  cached_.reset();
  options_.cast.keep = model.keep;
  model_ = std::make_shared<ModelDescription>(std::move(model));
  start_quantizer();
}

void Writer::refuse_forked_child() const {
  if (in_forked_child())
    throw InvalidArgument("a Publisher cannot be used after a fork; create one in this process");
}

uint64_t Writer::backlog() const {
  refuse_forked_child();
  return queue_->backlog();
}

void Writer::call(const std::function<void()>& work) {
  refuse_forked_child();
  const auto lock = calls_.acquire();
  group_->together(work);
}

Published Writer::publish(const std::function<Share(const Cast&)>& make_share, int64_t step,
                          const PublishOptions& options, Bytes identity) {
  Published published;
  call([&] {
    check_metadata(options.metadata);
    std::optional<CachedShare> given = std::exchange(cached_, std::nullopt);
    const bool is_known = given && given->identity == identity;
    if (!is_known) {
      given.reset();
      // A quantised share remembers the bounds of its blocks, so it serves only one step.
      given = {quantizer_ ? Bytes() : std::move(identity),
               std::make_unique<Share>(quantizer_ ? quantizer_->quantize(make_share({}), *group_)
                                                  : make_share(options_.cast))};
    }
    const Share& share = *given->share;
    const ShardPlan& plan = baseline_->plan();
    const bool routine = is_routine(step, options.anchor,
                                    is_known || describe_share(share, plan) == plan.description);
    published = submit(routine, options.metadata, [&] {
      if (!routine) return resume_else_anchor(share, step, options.anchor);
      if (options_.check_replicas) check_replicas(share, plan);
      if (!is_known) given->ranges = std::make_unique<ShareRanges>(share, plan.schema, plan.own());
      return draft_patch(step, *given->ranges);
    });
    if (routine && !given->identity.empty()) cached_ = std::move(given);
  });
  return published;
}

Published Writer::publish_streaming(const std::function<void(Intake&)>& fill, int64_t step,
                                    const PublishOptions& options) {
  Published published;
  call([&] {
    check_metadata(options.metadata);
    cached_.reset();
    if (!is_routine(step, options.anchor, true)) {
      CopyingIntake intake(options_);
      intake.fill(fill, quantizer_, *group_);
      const Share share = intake.finish();
      published = submit(false, options.metadata,
                         [&] { return resume_else_anchor(share, step, options.anchor); });
      return;
    }
    published = submit(true, options.metadata, [&] {
      return draft_patch([&](const std::shared_ptr<Diff>& diff) {
        const ShardPlan& plan = baseline_->plan();
        ReplicaCheck replicas = replica_check();
        ComparingIntake intake(options_, plan, *diff,
                               options_.check_replicas ? &replicas : nullptr);
        intake.fill(fill, quantizer_, *group_);
        intake.finish();
        if (options_.check_replicas) replicas.finish(*group_, plan.schema);
        return draft_compared(step, diff, defers_patch(diff->has_used_gpus()));
      });
    });
  });
  return published;
}

ReplicaCheck Writer::replica_check() const {
  return ReplicaCheck(context_->execution(),
                      model_ ? model_->buffers : std::span<const std::string>());
}

void Writer::check_replicas(const Share& share, const ShardPlan& plan) {
  if (rank_count_ == 1) return;
  ReplicaCheck replicas = replica_check();
  replicas.add(share, plan);
  replicas.finish(*group_, plan.schema);
}

std::optional<Version> Writer::flush() {
  call([&] {
    meet_ranks();
    await(Goal::kNoWork);
    store_owed_anchor();
    note_caught_up();
  });
  const Version newest = queue_->status().committed;
  return newest.sequence != 0 ? std::optional(newest) : std::nullopt;
}

void Writer::store_owed_anchor() {
  const auto is_owed = [&] {
    return on_any_rank(*group_, committer_ && committer_->owes_anchor());
  };
  if (!is_owed()) return;
  anchor_due_ = true;
  await(Goal::kNoWork);
  if (!is_owed()) return;
  const std::string cause = maintenance_->last_cause();
  throw StoreError(concat("an anchor has not reached ", context_->store().name(),
                          ", so new workers cannot join; publish again",
                          cause.empty() ? "" : ": " + cause));
}

bool Writer::is_routine(int64_t step, bool anchor, bool fits_plan) {
  struct Call {
    int64_t step;
    bool anchor;
    bool is_routine;
  };
  const std::vector<Call> calls = exchange_values(
      *group_, Call{step, anchor, !anchor && fits_plan && state_ == State::kInStep});
  for (size_t rank = 1; rank < calls.size(); ++rank) {
    if (calls[rank].step != calls[0].step || calls[rank].anchor != calls[0].anchor)
      throw InvalidArgument(
          concat("rank ", rank, " has another step or anchor setting than rank 0"));
  }
  return std::ranges::all_of(calls, &Call::is_routine);
}

/// A step that is not `routine` may replace the baseline, so it waits for all uploads.
Published Writer::submit(bool routine, std::string_view metadata,
                         const std::function<std::shared_ptr<Job>()>& draft) {
  auto lap = [last = Clock::now()]() mutable -> Seconds {
    const auto now = Clock::now();
    return now - std::exchange(last, now);
  };
  watch_backlog();
  UploadQueue::Hold hold = await(!routine || backlog_ == Backlog::kNone ? Goal::kNoUploads
                                 : backlog_ == Backlog::kOneStep        ? Goal::kNoneWaiting
                                                                        : Goal::kReplaceable);
  const Seconds waited = lap();
  std::optional<Priority::Urgent> urgent(std::in_place, steps_);
  std::shared_ptr<Job> job = draft();
  job->model() = model_;
  job->metadata() = metadata;
  Published published = (job->late_anchor() ? job->late_anchor() : job)->summary();
  published.wait = waited;
  // After this exchange either every rank queues the step, or none does. An upload that the step
  // builds on may have failed meanwhile, and `await` then throws the reason.
  if (std::ranges::any_of(exchange_status(), &UploadQueue::Status::is_stopped,
                          &RankStatus::queue)) {
    job.reset();
    hold.reset();
    urgent.reset();
    await(Goal::kNoUploads);
  }
  state_ = State::kInStep;
  published.encode = lap();
  // Rank 0 starts once it has committed, and must not find that the others have not begun.
  if (!committer_ && job->late_anchor())
    maintenance_->start(nullptr, std::exchange(job->late_anchor(), nullptr));
  queue_->push(std::move(job), std::move(hold));
  urgent.reset();
  last_step_ = published.step;
  if (background_) return published;
  await(Goal::kNoWork);
  published.upload = lap();
  return published;
}

void Writer::note_caught_up() {
  if (backlog_log_.has_outage())
    backlog_log_.clear(concat("uploads to ", context_->store().name(), " have caught up"));
}

/// Starts a timer that warns if the current upload is slow. The trainer may not call again soon, so
/// the warning cannot wait for the next step.
void Writer::watch_backlog() {
  constexpr Seconds kSlowUpload{2};
  const UploadQueue::Status before = queue_->status();
  if (before.state == UploadQueue::State::kIdle) note_caught_up();
  if (!committer_ || !options_.stream.warn || !before.is_busy() ||
      (backlog_alarm_ && !backlog_alarm_->wait(Seconds(0))))
    return;
  backlog_alarm_.emplace([this, before, kSlowUpload] {
    pause_for(kSlowUpload);
    const UploadQueue::Status now = queue_->status();
    if (!now.is_busy() || now.committed.sequence != before.committed.sequence ||
        context_->store().report_outage())
      return;
    backlog_log_.report(concat("uploads to ", context_->store().name(), " are piling up: ",
                               backlog_ == Backlog::kCoalesce ? "waiting steps become one patch"
                                                              : "the trainer waits for them",
                               ", and workers are behind"));
  });
}

std::vector<Writer::RankStatus> Writer::exchange_status() {
  const RankStatus own = {queue_->status(), state_ == State::kInStep, !maintenance_->is_idle(),
                          anchor_due_};
  std::vector<RankStatus> all;
  for (const Bytes& message : exchange_written(*group_, [&](WireWriter& out) { own.write(out); }))
    all.push_back(RankStatus::read(message));
  queue_->confirm(all.front().queue.committed);
  if (rank_count_ == 1) return all;
  const auto others = std::span(all).subspan(1);
  if (std::ranges::none_of(others, &RankStatus::has_maintenance)) maintenance_->note_others_ended();
  if (std::ranges::all_of(others, [&](const RankStatus& other) {
        return other.queue.has_waiting == all.front().queue.has_waiting &&
               other.queue.state != UploadQueue::State::kUploading && !other.queue.is_stopped();
      }))
    queue_->note_others_ended();
  return all;
}

/// Each rank waits briefly by itself and then exchanges its status, until all have reached `goal`.
UploadQueue::Hold Writer::await(Goal goal) {
  using Status = UploadQueue::Status;
  const auto has_reached = [&](const Status& own) {
    if (goal >= Goal::kNoUploads || own.is_stopped()) return !own.is_busy();
    return !own.has_waiting || (goal == Goal::kReplaceable &&
                                (!committer_ || own.state == UploadQueue::State::kUploading));
  };
  while (true) {
    if (goal == Goal::kNoWork) maintenance_->is_idle(kGroupPoll);
    UploadQueue::Hold hold = queue_->hold(has_reached, kGroupPoll);
    const std::vector<RankStatus> all = exchange_status();
    const auto any = [&](auto test) { return std::ranges::any_of(all, test); };
    const auto any_queue = [&](auto test) {
      return std::ranges::any_of(all, test, &RankStatus::queue);
    };
    const bool is_idle = !any_queue(&Status::is_busy);

    if (any_queue(&Status::is_stopped)) {
      queue_->cancel();
      if (is_idle) recover();
      goal = Goal::kNoUploads;
      continue;
    }
    if (all.front().anchor_due && !any(&RankStatus::has_maintenance) &&
        std::ranges::all_of(all, &RankStatus::is_in_step)) {
      // The snapshots hold a committed version only once the uploads have ended.
      if (is_idle) start_anchor(*group_);
      goal = std::max(goal, Goal::kNoUploads);
      continue;
    }
    // A step can be replaced only while no rank has started it, and rank 0 is not about to.
    if (goal == Goal::kReplaceable && (all.front().queue.state != UploadQueue::State::kUploading ||
                                       any_queue(std::not_fn(&Status::has_waiting))))
      goal = Goal::kNoneWaiting;
    if (goal == Goal::kReplaceable ||
        (goal == Goal::kNoneWaiting && !any_queue(&Status::has_waiting)) ||
        (is_idle && (goal == Goal::kNoUploads || !any(&RankStatus::has_maintenance)))) {
      maintenance_->throw_unreported();
      return hold;
    }
  }
}

/// A barrier. A rank must not hold its upload queue until all ranks have arrived, since another
/// rank may be waiting for this rank's uploads.
void Writer::meet_ranks() { group_->exchange(); }

void Writer::throw_failed_upload() {
  meet_ranks();
  UploadQueue::Hold hold = queue_->hold([](const auto& /*status*/) { return true; }, Seconds(0));
  const std::vector<RankStatus> all = exchange_status();
  hold.reset();
  if (std::ranges::any_of(all, &UploadQueue::Status::is_stopped, &RankStatus::queue))
    await(Goal::kNoUploads);
}

/// Takes the snapshots back to the last commit that is certain, and throws what went wrong.
void Writer::recover() {
  state_ = State::kLost;
  if (const std::exception_ptr failure = queue_->reset()) std::rethrow_exception(failure);
  group_->exchange();
  throw StoreError("an upload was abandoned; publish again");
}

/// Finds out what was really committed, and tells every rank.
std::optional<Record> Writer::refresh() {
  run_with_keepalive(*group_, rank_count_, [&] {
    if (committer_) committer_->refresh();
  });
  const Bytes json =
      group_
          ->exchange(as_bytes(committer_ && committer_->head() ? to_json(*committer_->head()) : ""))
          .front();
  if (json.empty()) return std::nullopt;
  Record head = parse_record(as_text(json), "the head");
  queue_->confirm(head.version);
  return head;
}

std::shared_ptr<Job> Writer::resume_else_anchor(const Share& share, int64_t step, bool anchor) {
  state_ = State::kLost;
  anchor_due_ = false;
  const auto plan_after = [&](const ShardPlan& earlier) {
    ShardPlan plan = agree_on_plan(*group_, share, earlier);
    // Check only the user's `keep` patterns: those that a model adds may match no published tensor.
    Cast asked = options_.cast;
    std::erase_if(asked.keep, [&](const std::string& pattern) {
      return std::ranges::find(own_keep_, pattern) == own_keep_.end();
    });
    check_keep(plan.schema, asked);
    if (quantizer_) quantizer_->check_step(plan.schema);
    check_replicas(share, plan);
    return plan;
  };
  const std::optional<Record> head = refresh();
  if (head && !anchor) {
    std::shared_ptr<Job> job;
    const std::optional<std::string> fault = tolerate(*group_, is_bad_data, [&] {
      ShardPlan plan = plan_after(baseline_->plan());
      run_with_keepalive(*group_, rank_count_, [&] {
        if (!committer_) return;
        committer_->check_schema(plan.schema);
        committer_->attacher().prepare(plan.schema, head, model_);
      });
      baseline_->resume(*context_, *group_, std::move(plan), share, *head);
      base_ = head->version;
      job =
          draft_patch(step, ShareRanges(share, baseline_->plan().schema, baseline_->plan().own()));
    });
    if (!fault) return job;
    context_->warn(*fault + "; publishing an anchor instead of a patch");
  }
  ShardPlan plan = plan_after({});
  run_with_keepalive(*group_, rank_count_, [&] {
    if (committer_) committer_->attacher().prepare(plan.schema, head, model_);
  });
  const bool is_first = !head && !anchor;
  if (is_first && !options_.stream.start_from.empty())
    return draft_from_start(std::move(plan), share, step);
  baseline_->take(*context_, std::move(plan), share);
  std::optional<Digest> digest;
  if (background_) {
    const std::vector<uint64_t> crcs = scan_crcs(baseline_->source(), context_->execution());
    digest = joint_digest(*group_, baseline_->plan(), crcs);
    if (is_first) return draft_before_anchor(step, crcs, *digest);
  }
  return draft_anchor(*group_, borrow_baseline(),
                      label(head ? head->version.sequence + 1 : 1, step, true), digest);
}

std::shared_ptr<Job> Writer::draft_before_anchor(int64_t step, const std::vector<uint64_t>& crcs,
                                                 const Digest& digest) {
  const auto job = std::make_shared<Job>(
      *context_, *group_, baseline_->shared_plan(), label(1, step, false),
      [&](const Sink& /*sink*/, Edits& /*edits*/) { return Encoded{0, crcs, crcs, {}}; });
  job->late_anchor() = draft_anchor_behind(*group_, {1, digest, step});
  return job;
}

std::shared_ptr<Job> Writer::draft_from_start(ShardPlan plan, const Share& share, int64_t step) {
  std::optional<Start> start;
  std::shared_ptr<const Source> files;
  Digest digest;
  run_with_keepalive(*group_, rank_count_, [&] {
    if (const StreamContext* parent = start.emplace(*context_).parent()) {
      check_stream_schema(*parent, start->record(), plan.schema);
      digest = start->record().version.digest;
      return;
    }
    files = start->checkpoint(plan.schema);
    if (committer_) digest = scan(*files, context_->execution());
  });
  agree(*group_, "start_from", [&](WireWriter& out) { out.fixed(files ? Digest() : digest); });
  base_ = {0, exchange_values(*group_, digest).front()};
  if (files) {
    baseline_->take_start(*context_, std::move(plan), share, files);
    if (base_.digest != joint_digest(*group_, baseline_->plan(),
                                     scan_crcs(baseline_->source(), context_->execution()))) {
      throw SchemaMismatch(
          concat("the checkpoint ", quote(start->name()),
                 " differs between the ranks, or in tensors that the trainer has tied"));
    }
  } else {
    baseline_->resume(*start->parent(), *group_, std::move(plan), share, start->record());
  }
  std::shared_ptr<Job> job =
      draft_patch(step, ShareRanges(share, baseline_->plan().schema, baseline_->plan().own()));
  job->start_from() = printable(start->name());
  return job;
}

std::shared_ptr<Job> Writer::draft_patch(
    const std::function<std::shared_ptr<Job>(const std::shared_ptr<Diff>&)>& draft) {
  try {
    const Source& before = baseline_->source();
    std::shared_ptr<Job> job = draft(std::make_shared<Diff>(
        before, before.ties(),
        Diff::Options{options_.codec, context_->execution(), baseline_->is_kept(), &last_counts_}));
    if (!baseline_->is_kept()) check_rebuilt(job->base(), base_);
    if (job->base() != base_.digest)
      throw Conflict("the weights changed while they were being published; no version was made");
    return job;
  } catch (const Error& error) {
    // The baseline may be at fault, so the next call checks it.
    if (error.kind() == ErrorKind::kConflict) state_ = State::kLost;
    throw;
  }
}

/// Only GPU steps are deferred. On the host, a cell is coded while the comparison has it in cache,
/// and parts upload meanwhile.
bool Writer::defers_patch(bool uses_gpus) { return background_ && on_any_rank(*group_, uses_gpus); }

std::shared_ptr<Job> Writer::draft_patch(int64_t step, const Source& after) {
  return draft_patch([&](const std::shared_ptr<Diff>& diff) {
    if (defers_patch(is_on_gpus(after))) {
      diff->compare(after);
      return draft_compared(step, diff, true);
    }
    return std::make_shared<Job>(*context_, *group_, baseline_->shared_plan(),
                                 label(base_.sequence + 1, step, false),
                                 [&](const Sink& sink, Edits& edits) {
                                   Encoded encoded = diff->compare_and_encode(after, sink);
                                   edits = diff->take_edits();
                                   return encoded;
                                 });
  });
}

std::shared_ptr<Job> Writer::draft_compared(int64_t step, const std::shared_ptr<Diff>& diff,
                                            bool is_deferred) {
  const Job::Encode encode = [diff](const Sink& sink, Edits& edits) {
    Encoded encoded = diff->encode(sink);
    edits = diff->take_edits();
    return encoded;
  };
  const auto& plan = baseline_->shared_plan();
  const Job::Label patch = label(base_.sequence + 1, step, false);
  if (!is_deferred) return std::make_shared<Job>(*context_, *group_, plan, patch, encode);
  return std::make_shared<Job>(*context_, *group_, plan, patch,
                               joint_outcome(*group_, *plan, diff->summary()), encode);
}

std::shared_ptr<Job> Writer::draft_anchor(Group& group, std::shared_ptr<const Source> weights,
                                          const Job::Label& anchor,
                                          const std::optional<Digest>& digest, Priority* ahead) {
  Job::Encode encode = [this, ahead, weights = std::move(weights)](const Sink& sink,
                                                                   Edits& /*edits*/) {
    const Priority::Behind behind(ahead);
    return write_anchor_segments(*weights, context_->execution(), sink);
  };
  const auto& plan = baseline_->shared_plan();
  if (!digest) return std::make_shared<Job>(*context_, group, plan, anchor, encode);
  return std::make_shared<Job>(*context_, group, plan, anchor, Job::Outcome{.target = *digest},
                               std::move(encode));
}

std::shared_ptr<Job> Writer::draft_anchor_behind(Group& group, const Version& version) {
  return draft_anchor(group, baseline_->freeze(),
                      {version.sequence, version.step, options_.codec, true, false}, version.digest,
                      &steps_);
}

std::shared_ptr<const Source> Writer::borrow_baseline() const {
  return {std::shared_ptr<void>(), &baseline_->source()};
}

/// A step starts its upload early only if no step is ahead of it. Otherwise it would only take
/// bandwidth from the earlier step, and might yet be replaced.
Job::Label Writer::label(uint64_t sequence, int64_t step, bool is_anchor) const {
  return {sequence, step, options_.codec, is_anchor,
          !context_->store().is_local() && sequence <= queue_->status().committed.sequence + 1};
}

void Writer::advance(Job& job) {
  baseline_->advance(*context_, job.edits());
  base_ = job.version();
}

/// Runs on the uploader's thread, or on the caller's if there is none.
void Writer::upload(Job& job) {
  std::optional<Priority::Urgent> urgent(std::in_place, steps_);
  job.store_parts();
  const Record* record = committer_ ? &committer_->commit(job.draft(), job.model()) : nullptr;
  urgent.reset();
  if (record == nullptr) return baseline_->bound_frozen();
  report_checker_->note_commit(*record);
  queue_->confirm(record->version);
  if (job.late_anchor())
    maintenance_->start(committer(), std::exchange(job.late_anchor(), nullptr));
  // In the foreground no step is compared meanwhile, so the snapshot advances after the commit, and
  // workers get the version sooner.
  if (!is_on_threads()) advance(job);
  job.edits() = {};
  if (backlog_ == Backlog::kCoalesce && !queue_->status().has_waiting) note_caught_up();
  const Committer::Due due = maintenance_->is_idle() ? committer_->due() : Committer::Due::kNothing;
  anchor_due_ = due == Committer::Due::kAnchor && rank_count_ > 1;
  if (due == Committer::Due::kPrune) maintenance_->start(committer(), nullptr);
  if (Group alone; due == Committer::Due::kAnchor && rank_count_ == 1) start_anchor(alone);
  baseline_->bound_frozen();
}

void Writer::start_anchor(Group& group) {
  anchor_due_ = false;
  std::shared_ptr<Job> anchor;
  const auto unless_cancelled = [](const Error& error) {
    return error.kind() != ErrorKind::kCancelled;
  };
  const std::optional<std::string> fault = tolerate(group, unless_cancelled, [&] {
    anchor = background_ ? draft_anchor_behind(group, base_)
                         : draft_anchor(group, borrow_baseline(),
                                        label(base_.sequence, base_.step, true), {});
    check_rebuilt(anchor->version().digest, base_);
  });
  if (fault) maintenance_->report(committer(), *fault);
  maintenance_->start(committer(), fault ? nullptr : anchor);
}

}  // namespace weightpulse
