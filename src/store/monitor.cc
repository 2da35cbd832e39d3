#include "store/monitor.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/text.h"

namespace weightpulse {
namespace {

constexpr std::chrono::milliseconds kUsualSilence{1500};
// A store that reports no progress, such as one written in Python, is given enough time to read at
// this rate before it counts as silent.
constexpr double kSlowBytesPerSecond = 1e6;

thread_local MonitoredStore::Call* current_call = nullptr;

}  // namespace

/// Tracks one call to the store, on the calling thread. Only a read can count as silent: after the
/// last byte of a write, a slow network may take long to drain.
class MonitoredStore::Call {
 public:
  Call(MonitoredStore& store, std::optional<uint64_t> bytes_to_read)
      : store_(store),
        outer_(std::exchange(current_call, this)),
        scope_([this, outer = interrupt_check()] {
          if (outer) outer();
          store_.time_unavailable();
        }) {
    if (!bytes_to_read) return;
    const std::scoped_lock lock(store_.mutex_);
    const Seconds usual =
        kUsualSilence + Seconds(static_cast<double>(*bytes_to_read) / kSlowBytesPerSecond);
    read_ = store_.reads_.insert(
        store_.reads_.end(), {asked_, deadline_after(std::max(usual, 2 * store_.last_duration_))});
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    current_call = outer_;
    const std::scoped_lock lock(store_.mutex_);
    if (read_) store_.reads_.erase(*read_);
  }

  MonitoredStore& store() const { return store_; }

  void expect_silence(Seconds wait) {
    const std::scoped_lock lock(store_.mutex_);
    asked_ = deadline_after(wait);
    if (read_) (*read_)->due = asked_ + kUsualSilence;
  }

  void note_progress() {
    const std::scoped_lock lock(store_.mutex_);
    store_.failing_since_.reset();
    store_.progressed_ = asked_ = Clock::now();
    if (read_) (*read_)->due = asked_ + kUsualSilence;
  }

  void note_answer() {
    const Seconds duration = Clock::now() - asked_;
    const Seconds whole = Clock::now() - started_;
    note_progress();
    {
      const std::scoped_lock lock(store_.mutex_);
      store_.last_duration_ = duration;
      store_.least_duration_ = std::min(store_.least_duration_, whole);
      if (read_) (*read_)->due = deadline_after(std::max<Seconds>(kUsualSilence, 2 * duration));
    }
    if (store_.outages_.has_outage()) store_.outages_.clear(store_.name() + " is answering again");
  }

 private:
  MonitoredStore& store_;
  Call* outer_;
  InterruptScope scope_;
  const Clock::time_point started_ = Clock::now();
  Clock::time_point asked_ = started_;
  std::optional<std::list<Read>::iterator> read_;
};

void note_progress() {
  if (current_call != nullptr) current_call->note_progress();
}
void note_answer() {
  if (current_call != nullptr) current_call->note_answer();
}
void note_retry(const std::string& cause) {
  if (current_call != nullptr) current_call->store().note_failure(cause);
}
void expect_silence(Seconds wait) {
  if (current_call != nullptr) current_call->expect_silence(wait);
}

MonitoredStore::MonitoredStore(std::shared_ptr<Store> inner, const Warn& warn)
    : inner_(std::move(inner)), outages_(warn), refusals_(warn) {
  if (!inner_) throw InvalidArgument("the store is null");
}

template <typename Body>
auto MonitoredStore::monitored(std::optional<uint64_t> bytes_to_read, Body body) {
  Call call(*this, bytes_to_read);
  try {
    auto result = body();
    call.note_answer();
    return result;
  } catch (const Unavailable&) {
    call.note_answer();
    throw;
  }
}

std::optional<Bytes> MonitoredStore::get(const std::string& key, const ReadOptions& options) {
  // For any key but an object's, `length` is only a limit, and does not tell how much will be read.
  const uint64_t expected = key.starts_with("objects/") ? options.length : 0;
  try {
    std::optional<Bytes> bytes = monitored(expected, [&] { return inner_->get(key, options); });
    if (bytes && key == kHeadKey) has_read_head_ = true;
    return bytes;
  } catch (const Forbidden&) {
    if (key == kHeadKey || !get(kHeadKey, {.length = 1})) throw;
    return std::nullopt;
  }
}

std::optional<Bytes> MonitoredStore::watch(const std::string& key, uint64_t limit,
                                           const std::optional<Bytes>& known, Seconds timeout) {
  std::optional<std::string> refused;
  std::optional<Bytes> bytes = monitored(0, [&]() -> std::optional<Bytes> {
    try {
      return inner_->watch(key, limit, known, timeout);
    } catch (const Forbidden& error) {
      if (has_read_head_) throw;
      refused = error.what();
      return std::nullopt;
    }
  });
  if (bytes) has_read_head_ = true;
  {
    const std::scoped_lock lock(mutex_);
    refusal_ = refused;
  }
  if (refused) {
    refusals_.report(*refused + "; some hosts answer so until a stream begins");
    pause_for(std::min(timeout, Seconds(0.5)));
  } else if (refusals_.has_outage()) {
    refusals_.clear(name() + " can now be read");
  }
  return bytes;
}

void MonitoredStore::put(const std::string& key, const Blob& bytes) {
  monitored({}, [&] { return inner_->put(key, bytes), true; });
}

bool MonitoredStore::create(const std::string& key, const Blob& bytes) {
  return monitored({}, [&] { return inner_->create(key, bytes); });
}

void MonitoredStore::remove(const std::string& key) {
  monitored({}, [&] { return inner_->remove(key), true; });
}

std::vector<std::string> MonitoredStore::list(const std::string& folder) {
  return monitored({}, [&] { return inner_->list(folder); });
}

unsigned MonitoredStore::connections_for(uint64_t count) const {
  constexpr Seconds kNear{0.02};
  const std::scoped_lock lock(mutex_);
  return least_duration_ > kNear ? kConnections : std::min<uint64_t>(kConnections, 1 + count / 8);
}

Seconds MonitoredStore::time_unavailable() {
  std::unique_lock lock(mutex_);
  const auto now = Clock::now();
  Clock::time_point since = failing_since_.value_or(now);
  if (!reads_.empty() && progressed_ + kUsualSilence < since) {
    // Reads that begin after another read is overdue must not delay noticing the outage.
    const Clock::time_point first =
        std::max(std::ranges::min(reads_, {}, &Read::due).due, progressed_ + kUsualSilence);
    Clock::time_point last = first;
    for (const Read& read : reads_) {
      if (read.started < first) last = std::max(last, read.due);
    }
    since = std::min(since, last);
  }
  lock.unlock();
  if (now - since >= kBriefOutage && !outages_.has_outage())
    outages_.report(describe_outage() + "; trying again");
  return now - since;
}

void MonitoredStore::note_failure(const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  if (!failing_since_) failing_since_ = Clock::now();
  cause_ = cause;
}

bool MonitoredStore::report_outage() {
  if (time_unavailable() <= Seconds(0)) return false;
  outages_.report(describe_outage() + "; trying again");
  return true;
}

std::string MonitoredStore::describe_outage() const {
  const std::string store = name();
  const std::scoped_lock lock(mutex_);
  return concat(store, " is not answering", failing_since_ ? ": " + cause_ : "");
}

std::optional<std::string> MonitoredStore::refusal() const {
  const std::scoped_lock lock(mutex_);
  return refusal_;
}

}  // namespace weightpulse
