#include <weightpulse/internal/updater.h>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/task.h"
#include "base/text.h"
#include "control/calls.h"
#include "control/engines.h"
#include "stream/fleet/lineage.h"
#include "stream/fleet/prometheus.h"
#include "stream/log/tags.h"

namespace weightpulse {
namespace {

using nlohmann::json;

constexpr std::array<FieldRule, 9> kCallFields = {{{"sequence", FieldRule::kCount},
                                                   {"step", FieldRule::kInteger},
                                                   {"tag", FieldRule::kText},
                                                   {"follow", FieldRule::kFlag},
                                                   {"complete", FieldRule::kFlag},
                                                   {"digest", FieldRule::kText},
                                                   {"stream_id", FieldRule::kText},
                                                   {"settings", FieldRule::kObject},
                                                   {"timeout", FieldRule::kNumber}}};

/// Ends the work on a target that has been replaced, or whose memory has.
struct Redirected : std::exception {};

/// Runs `work`, and returns what went wrong. Only the thread's cancellation gets through.
std::optional<Error> error_of(const std::function<void()>& work) {
  std::optional<Error> failure;
  try {
    work();
  } catch (const Redirected&) {  // NOLINT(bugprone-empty-catch): that is no failure.
  } catch (const Error& error) {
    failure.emplace(error);
  } catch (const std::exception& error) {
    failure.emplace(IoError(error.what()));
  }
  check_interrupt();
  return failure;
}

/// Whether trying again cannot mend the error.
bool needs_a_person(ErrorKind kind) {
  return kind == ErrorKind::kInvalidArgument || kind == ErrorKind::kSchemaMismatch ||
         kind == ErrorKind::kUnsupportedFormat || kind == ErrorKind::kTrustError;
}

}  // namespace

class Updater::Impl {
 public:
  explicit Impl(UpdaterOptions options)
      : options_(std::move(options)),
        settings_(options_.settings),
        name_(settings_.fields().value("name", options_.default_name)),
        engines_(options_,
                 {.writing = [this] { note_writing(); }, .unproved = [this] { note_unproved(); }}),
        outages_(options_.warn) {
    const json& fields = settings_.fields();
    const VersionSelector version = selector_in(fields);
    if (fields.contains("url")) first_stream_ = stream_for(json::object());
    if (const bool follows = fields.value("follow", false); follows || !version.is_newest()) {
      standing_ = {stream_for(json::object()), version, follows};
      is_settled_ = is_ready_ = false;
    }
    mover_.emplace([this] { move_for_ever(); });
    watcher_.emplace([this] { watch_engines(); });
  }

  uint64_t aim(const std::string& text) {
    const json call = parse_object(text, "the call");
    check_fields(call, kCallFields, "the call");
    // A relay or a cache may show a version some time after its commit.
    const double patience = std::min(60.0, call.value("timeout", 120.0) / 2);
    Target target = {.version = selector_in(call),
                     .follows = call.value("follow", false),
                     .complete = call.value("complete", false),
                     .digest = call.value("digest", ""),
                     .stream_id = call.value("stream_id", ""),
                     .patience = Seconds(patience != 0 ? patience : 60)};
    if (target.version.tag) tag_key(*target.version.tag);
    if (target.follows ? target.version.step || target.version.sequence
                       : target.version.is_newest())
      throw InvalidArgument(
          "name a sequence number, a step or a tag, or follow the stream or a tag");
    const json granted = settings_.grant(call.value("settings", json::object()),
                                         !target.digest.empty() || !target.stream_id.empty());
    const std::scoped_lock lock(mutex_);
    target.stream = stream_for(granted);
    const std::shared_ptr<Calls::Call> before = calls_.pending();
    const uint64_t ticket = calls_.add(std::move(target));
    if (calls_.pending() != before) redirect();
    return ticket;
  }

  std::optional<std::string> outcome(uint64_t ticket) const {
    const std::scoped_lock lock(mutex_);
    return calls_.outcome(ticket);
  }

  bool is_ready() const { return is_ready_; }

  json status() const {
    const std::scoped_lock lock(mutex_);
    const Target* target = newest_target();
    json aimed = target != nullptr ? json_of(target->version) : json();
    if (target != nullptr) aimed["follow"] = target->follows;
    const WorkerStatus own = own_status();
    return {{"name", name_},
            {"instance", instance_},
            {"ready", is_ready_.load()},
            {"target", aimed},
            {"version", own.sequence != 0 ? json_of(last_->synced.version) : json()},
            {"lag", own.lag},
            {"error", error_ ? json(concat(own.error, ": ", error_->what())) : json()},
            {"updates", updates_},
            {"last_update", last_ ? json_of(*last_) : json()}};
  }

  std::string metrics() const {
    const std::scoped_lock lock(mutex_);
    const std::vector<WorkerStatus> own = {own_status()};
    const auto own_metric = [&](std::string_view name, auto value, std::string_view help) {
      return worker_metric(name, own, [=](const WorkerStatus&) { return value; }, help);
    };
    const bool follows_newest = standing_ && standing_->follows && !standing_->version.tag;
    return worker_metrics(own) +
           own_metric("worker_sequence", own.front().sequence, "The version that it holds.") +
           own_metric("worker_ready", is_ready_.load(), "Whether it takes requests.") +
           own_metric("worker_pinned", standing_ && !follows_newest,
                      "Whether it keeps to a version or a tag.") +
           own_metric("worker_updates_total", updates_, "Updates that it has proved.");
  }

 private:
  // Call the next four functions with `mutex_` held.

  const Target* newest_target() const {
    if (calls_.pending()) return &calls_.pending()->target;
    return standing_ ? &*standing_ : nullptr;
  }

  /// A call that names no stream means the one in use.
  std::shared_ptr<WatchedStream> stream_for(const json& granted) const {
    for (const Target* known : {newest_target(), standing_ ? &*standing_ : nullptr}) {
      if (known != nullptr && (granted.empty() || granted == known->stream->granted()))
        return known->stream;
    }
    if (first_stream_ && granted.empty()) return first_stream_;
    return std::make_shared<WatchedStream>(settings_.for_subscriber(granted), granted, name_,
                                           options_.warn);
  }

  WorkerStatus own_status() const {
    WorkerStatus own = {.name = name_, .error = error_ ? concat(to_string(error_->kind())) : ""};
    if (last_) {
      own.sequence = is_ready_ ? last_->synced.version.sequence : 0;
      own.pause = last_->pause;
      own.bytes = last_->synced.bytes;
    }
    if (standing_) own.lag = std::max(standing_->stream->newest(), own.sequence) - own.sequence;
    return own;
  }

  void redirect() {
    ++generation_;
    changed_.notify_all();
  }

  /// A report of a version promises that no earlier one answers, so it ends before a way back.
  void note_writing() {
    const std::scoped_lock lock(mutex_);
    is_settled_ = false;
    if (goes_back_ && standing_) standing_->stream->reporter().note_no_version();
  }

  void note_unproved() {
    const std::scoped_lock lock(mutex_);
    withdraw();
  }

  /// Call with `mutex_` held.
  void withdraw() {
    is_settled_ = is_ready_ = false;
    if (standing_) standing_->stream->reporter().note_no_version();
  }

  /// An engine holds itself once somebody else has replaced its weights, as a deep sleep does.
  [[noreturn]] void watch_engines() {
    for (;; pause_for(Seconds(0.5))) {
      std::unique_lock lock(mutex_);
      const uint64_t updates = updates_;
      lock.unlock();
      bool is_held = false;
      // An engine that has died fails the server's own health check.
      if (error_of([&] { is_held = engines_.is_held(); }) || !is_held) continue;
      lock.lock();
      if (!is_ready_ || updates != updates_) continue;
      withdraw();
      redirect();
    }
  }

  /// A server reports that it holds no version, or the report of its last run would still count.
  void await_a_target() {
    const auto has_target = [&] { return newest_target() != nullptr; };
    std::unique_lock lock(mutex_);
    while (first_stream_ && first_stream_->newest() == 0 && !has_target()) {
      lock.unlock();
      first_stream_->reporter().start();
      error_of([&] { first_stream_->await_news(Seconds(0)); });
      lock.lock();
      wait_until(changed_, lock, has_target, deadline_after(Seconds(1)));
    }
  }

  [[noreturn]] void move_for_ever() {
    await_a_target();
    Backoff backoff(Seconds(0.25), Seconds(5));
    while (true) {
      std::unique_lock lock(mutex_);
      wait_until(changed_, lock, [&] { return newest_target() != nullptr; });
      const std::shared_ptr<Calls::Call> call = calls_.pending();
      const Target target = *newest_target();
      const uint64_t generation = generation_;
      lock.unlock();
      const std::optional<Error> error = error_of([&] {
        const InterruptScope scope([&, outer = interrupt_check()] {
          outer();
          if (generation_ != generation) throw Redirected();
        });
        target.stream->reporter().watch([&] { call ? carry_out(*call) : keep_to(target); });
        backoff.reset();
      });
      if (error) fail(call.get(), *error);
      if (!error || call) continue;
      lock.lock();
      wait_until(
          changed_, lock, [&] { return generation_ != generation; },
          deadline_after(backoff.next()));
    }
  }

  void carry_out(Calls::Call& call) { move_to(call.target, call.target.resolve(), &call); }

  /// One round on the standing target: a move, or a wait for news.
  void keep_to(const Target& target) {
    std::unique_lock lock(mutex_);
    const std::optional<Version> held =
        is_settled_ && last_ ? std::optional(last_->synced.version) : std::nullopt;
    lock.unlock();
    if (!held || target.follows) {
      const Record wanted = resolve_standing(target);
      if (wanted.version != held) return move_to(target, wanted, nullptr);
    }
    // The head does not change when a tag moves.
    target.stream->await_news(Seconds(target.follows && target.version.tag ? 1 : 20));
    lock.lock();
    if (is_settled_) announce(*target.stream);
    lock.unlock();
    if (target.stream->context().store().time_unavailable() <= Seconds(0))
      outages_.clear("the server reads its stream again");
  }

  /// A server that was pinned by a tag stays with that version when the tag moves.
  Record resolve_standing(Target target) const {
    if (target.follows || !target.version.tag || pinned_sequence_ == 0) return target.resolve();
    try {
      return target.resolve();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kConflict && error.kind() != ErrorKind::kNotFound) throw;
    }
    target.version = {.sequence = pinned_sequence_};
    return target.resolve();
  }

  void move_to(Target target, const Record& wanted, Calls::Call* call) {
    std::unique_lock lock(mutex_);
    const bool has_unreadable_memory = last_ && !last_->proof.reloaded.empty();
    goes_back_ = last_ && (wanted.stream != stream_id_ ||
                           wanted.version.sequence < last_->synced.version.sequence);
    lock.unlock();
    const ServerUpdate done = engines_.update(
        {target.stream->granted(), wanted.version,
         wanted.tag.empty() ? std::nullopt : target.version.tag, target.complete,
         settings_.fields().value("kv_cache", "") == "keep", has_unreadable_memory});
    target.complete = false;
    target.stream_id.clear();
    target.digest = target.follows ? "" : wanted.version.digest.hex();
    if (target.version.step) target.version = {.sequence = wanted.version.sequence};
    pinned_sequence_ = wanted.version.sequence;
    stream_id_ = wanted.stream;

    lock.lock();
    // A stream may take a moment to close, so not under the lock.
    const std::shared_ptr<WatchedStream> earlier = standing_ ? standing_->stream : first_stream_;
    first_stream_.reset();
    standing_ = target;
    last_ = done;
    ++updates_;
    is_settled_ = is_ready_ = true;
    announce(*target.stream);
    if (call != nullptr) calls_.end(*call, json_of(done));
    lock.unlock();
    if (earlier && earlier != target.stream) earlier->reporter().stop();
    outages_.clear(concat("the server holds version ", wanted.version.sequence));
  }

  /// Call with `mutex_` held, after an update.
  void announce(WatchedStream& stream) {
    error_.reset();
    const Synced& synced = last_.value().synced;  // NOLINT(bugprone-unchecked-optional-access)
    stream.reporter().start();
    stream.reporter().note_version(
        stream_id_, synced.version.sequence,
        reported_digest(stream.context().keyring(), synced.version.digest), synced.pause,
        synced.bytes);
  }

  void fail(Calls::Call* call, const Error& error) {
    std::unique_lock lock(mutex_);
    error_.emplace(error);
    const bool has_started = updates_ != 0;
    if (call != nullptr) {
      // With no earlier target to return to, only this one can prove the memory again.
      if (!standing_ && !is_settled_) standing_ = call->target;
      return calls_.end(*call, json_of(error));
    }
    lock.unlock();
    const json& fields = settings_.fields();
    const bool must_start = fields.value("follow", false) || !selector_in(fields).is_newest();
    if (must_start && !has_started && needs_a_person(error.kind()))
      options_.give_up(error.kind(), error.what());
    outages_.report(concat(to_string(error.kind()), ": ", error.what(), "; trying again"),
                    std::string(to_string(error.kind())));
  }

  const UpdaterOptions options_;
  const ServerSettings settings_;
  const std::string name_;
  const std::string instance_ = to_hex(random_bytes(8));
  const Engines engines_;
  OutageLog outages_;
  // Only the mover's thread uses these two, which describe the last update.
  uint64_t pinned_sequence_ = 0;
  std::string stream_id_;

  mutable std::mutex mutex_;  ///< Guards the members below. The atomic ones may be read without it.
  std::condition_variable changed_;
  Calls calls_;
  std::shared_ptr<WatchedStream> first_stream_;  ///< That of the settings, until the first update.
  /// The target of the last call that succeeded, or else that of the settings.
  std::optional<Target> standing_;
  /// Rises whenever the mover must drop what it is doing.
  std::atomic<uint64_t> generation_ = 0;
  bool is_settled_ = true;  ///< Nothing was written since `last_`.
  bool goes_back_ = false;  ///< The move under way leads to an earlier version, or another stream.
  std::atomic<bool> is_ready_ = true;
  std::optional<ServerUpdate> last_;
  uint64_t updates_ = 0;
  std::optional<Error> error_;

  std::optional<Task> mover_;
  std::optional<Task> watcher_;
};

Updater::Updater(UpdaterOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Updater::~Updater() = default;
uint64_t Updater::aim(const std::string& call) { return impl_->aim(call); }
std::optional<std::string> Updater::outcome(uint64_t ticket) { return impl_->outcome(ticket); }
bool Updater::is_ready() const { return impl_->is_ready(); }
std::string Updater::status() const { return text_of(impl_->status()); }
std::string Updater::metrics() const { return impl_->metrics(); }

}  // namespace weightpulse
