#include "stream/read/reader.h"

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"

namespace weightpulse {
namespace {

/// Ends an attempt whose weights have changed under it, or are about to.
struct Overtaken : std::exception {};

}  // namespace

/// Has the weights to itself.
class Reader::Using {
 public:
  Using(Reader& reader, Use use) : reader_(reader) {
    std::unique_lock lock(reader.mutex_);
    wait_until(reader.changed_, lock, [&] {
      return reader.use_ == Use::kNone && (use == Use::kWriting || reader.waiting_commits_ == 0);
    });
    reader.use_ = use;
  }
  Using(const Using&) = delete;
  Using& operator=(const Using&) = delete;
  ~Using() {
    const std::scoped_lock lock(reader_.mutex_);
    reader_.use_ = Use::kNone;
    reader_.changed_.notify_all();
  }

 private:
  Reader& reader_;
};

/// One try at start-up, catch-up or repair. It first trusts what the weights are believed to be,
/// since preparing proves that anyway, and measures them only if it must.
class Reader::Attempt {
 public:
  Attempt(Reader& reader, Holder& holder, RouteFinder& routes,
          const std::optional<Holder::Note>& note, uint64_t epoch)
      : reader_(reader), holder_(holder), routes_(routes), note_(note), epoch_(epoch) {}

  Ticket run(const Record& wanted, const std::optional<Version>& committed) {
    holder_.attach(wanted, committed);
    const Synced synced = catch_up(wanted.version, note_ ? note_->version : committed);
    read_weights([&] { holder_.finish(synced, reader_.tracker_.highest()); });
    if (reader_.settled().second != epoch_) throw Overtaken();
    return {synced, epoch_};
  }

 private:
  /// Downloads stay outside this, and a commit interrupts it, so that no pause includes a fetch.
  void read_weights(const std::function<void()>& work) {
    if (note_) {
      work();
      return;
    }
    const Using reading(reader_, Use::kReading);
    if (reader_.epoch_ != epoch_) throw Overtaken();
    const InterruptScope scope([this, outer = interrupt_check()] {
      if (outer) outer();
      if (reader_.waiting_commits_ != 0) throw Overtaken();
    });
    work();
  }

  std::optional<Digest> measure(const std::optional<Version>& believed) {
    std::optional<Digest> held;
    read_weights([&] {
      held = holder_.measure();
      if (note_ || !believed || held == believed->digest) return;
      // Neither the version nor an update that builds on it can be trusted now.
      const std::scoped_lock lock(reader_.mutex_);
      reader_.version_.reset();
      epoch_ = ++reader_.epoch_;
    });
    return held;
  }

  Synced go_from(const std::optional<Digest>& held, const Version& wanted, bool repaired) {
    const std::vector<Patch> patches = routes_.fetch(held, wanted, holder_.needs());
    if (!patches.empty()) read_weights([&] { holder_.prepare(patches); });
    const bool from_anchor = !patches.empty() && !patches.front().base();
    return {wanted, routes_.downloaded(), patches.size() - (from_anchor ? 1 : 0), from_anchor,
            repaired};
  }

  Synced catch_up(const Version& wanted, const std::optional<Version>& believed) {
    if (!believed) return go_from(measure(believed), wanted, false);
    std::string cause;
    if (believed->digest != wanted.digest) {
      try {
        const Synced synced = go_from(believed->digest, wanted, false);
        reader_.repairs_in_a_row_ = 0;
        return synced;
      } catch (const BaseMismatch& error) {
        cause = error.what();
        cause = cause.substr(0, cause.rfind(';'));
      }
    }
    const std::optional<Digest> held = measure(believed);
    if (held == believed->digest) return go_from(held, wanted, false);
    if (cause.empty())
      cause =
          held ? concat("their digest is ", short_hex(*held)) : "they are missing or unreadable";
    note_repair(concat("the weights are no longer version ", believed->sequence, " (step ",
                       believed->step, "): ", cause));
    return go_from(held, wanted, true);
  }

  /// Repairs would only hide something that keeps altering the weights.
  void note_repair(const std::string& finding) {
    constexpr int kMaxRepairs = 8;
    if (++reader_.repairs_in_a_row_ > kMaxRepairs) {
      reader_.repairs_in_a_row_ = 0;
      throw BaseMismatch(concat(finding, "; after ", kMaxRepairs,
                                " repairs in a row, something else must be writing to them"));
    }
    reader_.context_.warn(finding + "; repairing them");
  }

  Reader& reader_;
  Holder& holder_;
  RouteFinder& routes_;
  const std::optional<Holder::Note>& note_;
  uint64_t epoch_;
};

Reader::Reader(std::shared_ptr<Store> store, SubscriberOptions options)
    : context_(std::move(store), std::move(options.stream)), tracker_(context_, options.max_age) {}

void Reader::keep_to(const Holder::Note& note, std::string remedy) {
  tracker_.set_remedy(std::move(remedy));
  tracker_.remember(note.stream, note.highest);
}

void Reader::attach(Holder& holder) {
  const auto lock = acquire(fetching_);
  if (const std::optional<Record> head = tracker_.wait(0, Seconds(0)))
    reach(*head, {},
          [&](RouteFinder& /*routes*/, const Record& wanted) { holder.attach(wanted, version()); });
}

std::optional<Record> Reader::await_head(const Request& request) {
  if (request.kind == Request::kCurrent) return tracker_.current(request.timeout);
  const uint64_t own =
      request.kind == Request::kNews ? settled().first.value_or(Version()).sequence : 0;
  if (!request.sequence) return tracker_.wait(own, request.timeout);
  if (request.sequence == 0U) throw InvalidArgument("sequence numbers start at 1");
  // The head is read even for the committed version, since the stream may have been replaced.
  std::optional<Record> head = tracker_.wait(*request.sequence - 1, request.timeout);
  if (!head)
    throw NotFound(
        concat(context_.store().name(), " does not offer version ", *request.sequence, " yet"));
  return request.sequence == own ? std::nullopt : head;
}

std::optional<Reader::Ticket> Reader::fetch(Holder& holder, const Request& request) {
  const auto lock = acquire(fetching_);
  std::optional<Record> head = await_head(request);
  if (!head) return std::nullopt;
  const std::optional<Holder::Note> note = holder.lock();
  if (note && note->stream == head->stream && note->highest > head->version.sequence) {
    // Either another process has gone further since we looked, or the store has gone back.
    tracker_.remember(note->stream, note->highest);
    head = tracker_.current(Seconds(0));
  }
  std::optional<Ticket> ticket;
  reach(*head, request, [&](RouteFinder& routes, const Record& wanted) {
    while (!ticket) {
      auto [committed, epoch] = settled();
      if (request.kind == Request::kAfresh) committed.reset();
      if (request.kind == Request::kNews && committed == wanted.version) return;
      try {
        ticket = Attempt(*this, holder, routes, note, epoch).run(wanted, committed);
      } catch (const Overtaken&) {  // NOLINT(bugprone-empty-catch): it starts again.
      }
    }
  });
  return ticket;
}

/// A missing object was pruned under us or is not visible yet.
void Reader::reach(Record head, const Request& request,
                   const std::function<void(RouteFinder&, const Record&)>& attempt) {
  constexpr int kMaxTries = 7;
  Backoff backoff(Seconds(context_.store().is_local() ? 0.01 : 0.1), Seconds(2));
  for (int tries = 1;; ++tries) {
    RouteFinder routes(context_, head);
    std::optional<Record> wanted;
    if (request.step) wanted = routes.find_step(*request.step);
    try {
      if (request.sequence && request.sequence != head.version.sequence)
        wanted = routes.record(*request.sequence);
      attempt(routes, wanted.value_or(head));
      return;
    } catch (const NotFound&) {
      if (tries == kMaxTries) throw;
    }
    pause_for(backoff.next());
    head = tracker_.wait(0, Seconds(0)).value_or(head);
  }
}

void Reader::commit(Ticket& ticket, const std::function<void()>& write) {
  std::optional<Using> writing;
  {
    const auto leave = [](Reader* reader) { --reader->waiting_commits_; };
    ++waiting_commits_;
    const std::unique_ptr<Reader, decltype(leave)> waiting(this, leave);
    writing.emplace(*this, Use::kWriting);
  }
  std::unique_lock lock(mutex_);
  if (ticket.epoch != epoch_) {
    throw Conflict(
        concat("the update to version ", ticket.synced.version.sequence,
               " is stale, since the weights have changed after it was fetched; fetch again"));
  }
  ticket.epoch = ++epoch_;
  if (write) {
    version_.reset();
    lock.unlock();
    write();
    lock.lock();
  }
  version_ = ticket.synced.version;
}

std::pair<std::optional<Version>, uint64_t> Reader::settled() {
  std::unique_lock lock(mutex_);
  wait_until(changed_, lock, [&] { return use_ != Use::kWriting && waiting_commits_ == 0; });
  return {version_, epoch_};
}

std::optional<Version> Reader::version() const {
  const std::scoped_lock lock(mutex_);
  return version_;
}

}  // namespace weightpulse
