#include "stream/read/reader.h"

#include <unistd.h>

#include "base/backoff.h"
#include "base/clock.h"
#include "base/text.h"
#include "stream/fleet/lineage.h"

namespace weightpulse {
namespace {

/// Ends an attempt whose weights have changed under it, or are about to.
struct Overtaken : std::exception {};

/// How long the store may be away before a fetch that is past its timeout gives up on it. A caller
/// that names no timeout is less likely to call again at once.
Seconds patience_of(const Reader::Request& request) {
  if (request.is_poll()) return Seconds(request.timeout > Seconds(0) ? 0.5 : 1.5);
  return request.timeout > Seconds(0) ? std::max(request.timeout, Seconds(0.5)) : Seconds::max();
}

}  // namespace

/// Has the weights to itself.
class Reader::Using {
 public:
  Using(Reader& reader, Use use) : reader_(reader) {
    std::unique_lock lock(reader.mutex_);
    reader.check_not_abandoned();
    wait_until(reader.changed_, lock, [&] {
      return reader.use_ == Use::kNone && (use == Use::kWriting || reader.waiting_commits_ == 0);
    });
    reader.use_ = use;
    reader.using_process_ = ::getpid();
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
  Attempt(Reader& reader, Holder& holder, const Routes& routes,
          const std::optional<Holder::Note>& note, uint64_t epoch)
      : reader_(reader), holder_(holder), routes_(routes), note_(note), epoch_(epoch) {}

  Ticket run(const Record& wanted, const std::optional<Version>& committed) {
    const auto started = Clock::now();
    holder_.attach(wanted, committed);
    Synced synced = catch_up(wanted.version, note_ ? note_->version : committed);
    read_weights([&] { holder_.finish(synced, reader_.tracker_.highest()); });
    if (reader_.settled().second != epoch_) throw Overtaken();
    synced.download = downloading_;
    synced.prepare = Clock::now() - started - downloading_;
    return {synced, epoch_, wanted.stream};
  }

 private:
  /// A commit interrupts this, and while one is expected downloads stay outside it, so that no
  /// pause includes a fetch.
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
      reader_.reporter_.note_no_version();
      epoch_ = ++reader_.epoch_;
    });
    return held;
  }

  /// Decodes the patches while the rest of them comes. Returns false if that turns out bad.
  bool prepare(const std::vector<Patch>& patches) {
    const auto decode = [&] { read_weights([&] { holder_.prepare(patches); }); };
    bool is_done = false;
    std::exception_ptr mismatch;
    // What may be the download's fault is settled once that has ended.
    const auto decode_early = [&] {
      try {
        decode();
        is_done = true;
      } catch (const Overtaken&) {  // NOLINT(bugprone-empty-catch)
      } catch (const BaseMismatch&) {
        mismatch = std::current_exception();
      } catch (const Error& error) {
        if (!is_bad_data(error) && error.kind() != ErrorKind::kStoreError) throw;
      }
    };
    if (routes_->is_fetching() &&
        !reader_.context_.background().run([routes = routes_] { return routes->finish_fetch(); },
                                           decode_early))
      return false;
    if (mismatch) std::rethrow_exception(mismatch);
    if (!is_done) decode();
    return true;
  }

  Synced go_from(const std::optional<Digest>& held, const Version& wanted, bool repaired) {
    std::vector<Patch> patches;
    do {
      const auto started = Clock::now();
      patches = reader_.context_.background().run([routes = routes_, held, wanted,
                                                   needs = holder_.needs(),
                                                   at_once = !note_ && reader_.expects_commit()] {
        return needs || at_once ? routes->fetch(held, wanted, needs)
                                : routes->start_fetch(held, wanted);
      });
      downloading_ += Clock::now() - started;
    } while (!patches.empty() && !prepare(patches));
    const bool from_anchor = !patches.empty() && !patches.front().base();
    return {wanted, routes_->downloaded(), patches.size() - (from_anchor ? 1 : 0), from_anchor,
            repaired};
  }

  Synced catch_up(const Version& wanted, const std::optional<Version>& believed) {
    if (!believed) return go_from(measure(believed), wanted, false);
    routes_->expect_start(believed->sequence);
    std::string cause;
    std::optional<Synced> patched;
    if (believed->digest != wanted.digest) {
      try {
        patched = go_from(believed->digest, wanted, false);
      } catch (const BaseMismatch& error) {
        cause = error.what();
        cause = cause.substr(0, cause.rfind(';'));
      }
    }
    if (patched && holder_.altered().empty()) reader_.repairs_.clear();
    if (patched) return count_altered(*patched, *believed);
    const std::optional<Digest> held = measure(believed);
    if (held == believed->digest) return count_altered(go_from(held, wanted, false), *believed);
    if (cause.empty())
      cause =
          held ? concat("their digest is ", short_hex(*held)) : "they are missing or unreadable";
    note_repair(*believed, cause);
    return go_from(held, wanted, true);
  }

  /// Writing a tensor again from its host copy is a repair too, though it downloads nothing.
  Synced count_altered(Synced synced, const Version& believed) {
    const std::vector<std::string> names = holder_.altered();
    synced.repaired = !names.empty();
    if (synced.repaired) note_repair(believed, concat("tensor ", quote(names[0]), " was altered"));
    return synced;
  }

  void note_repair(const Version& believed, const std::string& cause) {
    reader_.repairs_.note(reader_.context_,
                          concat("the weights are no longer version ", believed.sequence, " (step ",
                                 believed.step, "): ", cause));
  }

  Reader& reader_;
  Holder& holder_;
  const Routes& routes_;
  const std::optional<Holder::Note>& note_;
  uint64_t epoch_;
  Seconds downloading_{0};
};

Reader::Reader(std::shared_ptr<Store> store, SubscriberOptions options, const fs::path& folder)
    : reporter_(store, options),
      context_(std::move(store), std::move(options.stream)),
      tracker_(context_, options.max_age),
      // What a local store holds is as quick to read again as a copy would be.
      downloads_(context_.store().is_local()
                     ? fs::path()
                     : expand_home(options.downloads.empty() ? folder : options.downloads)),
      relay_outages_(context_.logger()) {}

void Reader::keep_to(const Holder::Note& note, std::string remedy) {
  tracker_.set_remedy(std::move(remedy));
  tracker_.remember(note.stream, note.highest, note.version);
}

void Reader::stop_download() {
  context_.background().stop();
  reporter_.stop();
}

void Reader::attach(Holder& holder) {
  const auto lock = fetching_.acquire();
  if (const std::optional<Record> head = wait_for_head(0, Seconds(0)))
    reach(*head, {.kind = Request::kCurrent}, [&](const Routes& /*routes*/, const Record& wanted) {
      holder.attach(wanted, version());
    });
}

std::optional<Record> Reader::wait_for_head(uint64_t after, Seconds timeout,
                                            const std::optional<Digest>& held) {
  const auto leave = [](Reader* reader) { reader->is_awaiting_news_ = false; };
  const std::unique_ptr<Reader, decltype(leave)> waiting(this, leave);
  is_awaiting_news_ = timeout > Seconds(0);
  return context_.background().run([=, this] { return tracker_.wait(after, timeout, held); });
}

Record Reader::current_head(Seconds timeout) {
  return context_.background().run([=, this] { return tracker_.current(timeout); });
}

std::optional<Record> Reader::await_head(const Request& request) {
  if (request.sequence == 0U) throw InvalidArgument("sequence numbers start at 1");
  if (request.sequence && request.step)
    throw InvalidArgument("name a step or a sequence number, not both");
  if (request.tag && (request.sequence || request.step))
    throw InvalidArgument("a tag names a version by itself, with no step or sequence number");
  if (request.kind == Request::kCurrent && !request.sequence) return current_head(request.timeout);
  const Version own =
      request.kind == Request::kNews ? settled().first.value_or(Version()) : Version();
  if (!request.sequence) return wait_for_head(own.sequence, request.timeout, own.digest);
  // The head is read even for the committed version, since the stream may have been replaced.
  std::optional<Record> head = wait_for_head(*request.sequence - 1, request.timeout);
  if (!head && request.kind == Request::kCurrent) current_head(Seconds(0));
  if (!head && context_.store().refusal()) throw_empty(context_);
  if (!head)
    throw NotFound(
        concat(context_.store().name(), " does not offer version ", *request.sequence, " yet"));
  return request.sequence == own.sequence && !is_replaced(own, *head) ? std::nullopt : head;
}

bool Reader::is_replaced(const Version& held, const Record& head) {
  if (head.version.sequence == held.sequence) return head.version.digest != held.digest;
  const std::vector<Record> kept = context_.background().run(
      [=, this] { return read_kept_records(context_, head.stream, {held.sequence}); });
  // Without its record, nothing shows that a rollback has not undone the version.
  return kept.empty() || kept.front().version.digest != held.digest;
}

std::optional<Reader::Ticket> Reader::fetch(Holder& holder, const Request& request) {
  std::optional<Ticket> ticket;
  reporter_.start();
  reporter_.watch([&] { ticket = fetch_in_time(holder, request); });
  return ticket;
}

std::optional<Reader::Ticket> Reader::fetch_in_time(Holder& holder, const Request& request) {
  const auto deadline = deadline_after(request.timeout);
  const Seconds patience = patience_of(request);
  const bool may_give_up = !context_.store().is_local() && patience != Seconds::max();
  std::unique_lock<std::timed_mutex> lock;
  try {
    const InterruptScope scope([&, outer = interrupt_check()] {
      if (outer) outer();
      const bool is_away = may_give_up && context_.store().time_away() >= patience;
      // Whatever is new goes to the thread that is waiting for it.
      const bool is_second = !lock && request.is_poll() && is_awaiting_news_;
      if ((is_away || is_second) && Clock::now() >= deadline) throw GaveUp();
    });
    lock = fetching_.acquire();
    context_.background().finish();
    context_.background().turn(may_give_up);
    Request rest = request;
    if (request.timeout > Seconds(0))
      rest.timeout = std::max<Seconds>(deadline - Clock::now(), Seconds(0.001));
    return fetch_locked(holder, rest);
  } catch (const GaveUp&) {
    if (!request.is_poll()) throw StoreError(context_.store().describe_outage());
    if (const std::optional<Version> held = version()) tracker_.check_age(*held);
    return std::nullopt;
  }
}

std::optional<Reader::Ticket> Reader::fetch_locked(Holder& holder, const Request& request) {
  std::optional<Record> head = await_head(request);
  if (!head) return std::nullopt;
  const std::optional<Holder::Note> note = holder.lock();
  if (note && note->stream == head->stream && note->highest > head->version.sequence) {
    // Either another process has gone further since we looked, or the store has gone back.
    tracker_.remember(note->stream, note->highest, note->version);
    head = current_head(Seconds(0));
  }
  std::optional<Ticket> ticket;
  reach(*head, request, [&](const Routes& routes, const Record& wanted) {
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
  downloads_.clear();
  if (ticket) offered_epoch_ = ticket->epoch;
  return ticket;
}

/// A missing object was pruned under us or is not visible yet, or a relay cannot get it for now.
void Reader::reach(Record head, const Request& request,
                   const std::function<void(const Routes&, const Record&)>& attempt) {
  constexpr int kMaxTries = 7;
  reporter_.note_stream_seen(head.version.time);
  const auto started = Clock::now();
  Backoff backoff(Seconds(context_.store().is_local() ? 0.01 : 0.1), Seconds(2));
  for (int tries = 1;; ++tries) {
    const auto routes = std::make_shared<RouteFinder>(context_, head);
    routes->keep_in(downloads_);
    std::optional<Record> wanted;
    Seconds pause = backoff.next();
    try {
      if (request.step) {
        wanted = context_.background().run([=] { return routes->find_step(*request.step); });
      } else if (request.tag) {
        wanted = context_.background().run([=] { return routes->find(*request.tag); });
      } else if (request.sequence && request.sequence != head.version.sequence) {
        wanted = context_.background().run([=] { return routes->record(*request.sequence); });
      }
      attempt(routes, wanted.value_or(head));
      relay_outages_.clear(context_.store().name() + " has what was missing again");
      return;
    } catch (const Unavailable& error) {
      relay_outages_.report(concat(error.what(), "; trying again"));
      const Seconds waited = Clock::now() - started;
      if (request.is_poll() && waited >= request.timeout) throw GaveUp();
      if (request.is_poll()) pause = std::min(pause, request.timeout - waited);
      if (!request.is_poll() && waited >= std::min(error.timeout, patience_of(request)))
        throw StoreError(error.what());
    } catch (const NotFound&) {
      if (tries >= kMaxTries || ((request.step || request.tag) && !wanted)) throw;
    }
    pause_for(pause);
    head = wait_for_head(0, Seconds(0)).value_or(head);
  }
}

void Reader::commit(Ticket& ticket, const std::function<void()>& write) {
  std::optional<Using> writing;
  std::unique_lock lock(mutex_);
  check_not_abandoned();
  using_process_ = ::getpid();
  ++waiting_commits_;
  lock.unlock();
  {
    const auto leave = [](Reader* reader) { --reader->waiting_commits_; };
    const std::unique_ptr<Reader, decltype(leave)> waiting(this, leave);
    writing.emplace(*this, Use::kWriting);
  }
  lock.lock();
  if (ticket.epoch != epoch_) {
    throw Conflict(
        concat("the update to version ", ticket.synced.version.sequence,
               " is stale, since the weights have changed after it was fetched; fetch again"));
  }
  ticket.epoch = ++epoch_;
  if (write) {
    version_.reset();
    lock.unlock();
    const auto started = Clock::now();
    try {
      reporter_.watch(write);
    } catch (...) {
      reporter_.note_no_version();
      throw;
    }
    ticket.synced.pause = Clock::now() - started;
    lock.lock();
  }
  version_ = ticket.synced.version;
}

void Reader::announce(const Ticket& ticket) {
  const Version& version = ticket.synced.version;
  const std::string digest = reported_digest(context_.keyring(), version.digest);
  const std::scoped_lock lock(mutex_);
  if (version_ == version)
    reporter_.note_version(ticket.stream, version.sequence, digest, ticket.synced.pause);
}

void Reader::forget() {
  const std::scoped_lock lock(mutex_);
  version_.reset();
  reporter_.note_no_version();
  ++epoch_;
}

std::pair<std::optional<Version>, uint64_t> Reader::settled() {
  std::unique_lock lock(mutex_);
  check_not_abandoned();
  wait_until(changed_, lock, [&] { return use_ != Use::kWriting && waiting_commits_ == 0; });
  return {version_, epoch_};
}

void Reader::check_not_abandoned() const {
  if (use_ != Use::kNone || waiting_commits_ != 0) check_not_forked(using_process_);
}

bool Reader::expects_commit() const {
  const std::scoped_lock lock(mutex_);
  return offered_epoch_ == epoch_;
}

std::optional<Version> Reader::version() const {
  const std::scoped_lock lock(mutex_);
  return version_;
}

}  // namespace weightpulse
