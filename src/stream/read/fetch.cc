// How a Reader finds a version, and has a holder prepare it.
#include "base/backoff.h"
#include "base/clock.h"
#include "base/scope_exit.h"
#include "base/text.h"
#include "group/collectives.h"
#include "patch/replay.h"
#include "stream/fleet/lineage.h"
#include "stream/log/tags.h"
#include "stream/read/reader.h"

namespace weightpulse {

/// One call of `Reader::fetch`. It finds the version, and tries again while objects are missing.
class Reader::Fetch {
 public:
  using Routes = std::shared_ptr<RouteFinder>;

  Fetch(Reader& reader, Request request, Group* group, Repairs& repairs)
      : reader_(reader),
        request_(std::move(request)),
        group_(group != nullptr ? *group : alone_),
        repairs_(repairs) {}

  /// Once the request's timeout has passed, the fetch gives up on a store that is unavailable.
  std::optional<Ticket> run(Holder& holder) {
    const auto deadline = deadline_after(request_.timeout);
    const bool may_give_up = !context_.store().is_local() && patience_ != Seconds::max();
    std::unique_lock<std::timed_mutex> lock;
    std::optional<Ticket> ticket;
    const auto fetch = [&] {
      const InterruptScope scope([&, outer = interrupt_check()] {
        if (outer) outer();
        const bool is_unavailable = may_give_up && context_.store().time_unavailable() >= patience_;
        // Another thread is already waiting for a new version, and will be the one to get it.
        const bool is_second = !lock && is_poll_ && reader_.is_awaiting_news_;
        if ((is_unavailable || is_second) && Clock::now() >= deadline) throw GaveUp();
      });
      agree_on_request();
      lock = reader_.fetching_.acquire();
      on_each_rank([&] { context_.background().finish(); });
      context_.background().turn(may_give_up);
      if (request_.timeout > Seconds(0))
        request_.timeout = std::max<Seconds>(deadline - Clock::now(), Seconds(0.001));
      ticket = run_locked(holder);
    };
    const auto accept_giving_up = [&](bool failed_here) {
      try {
        if (failed_here) throw;
      } catch (const GaveUp&) {
        if (!is_poll_) throw StoreError(context_.store().describe_outage());
        if (const std::optional<Version> held = reader_.version()) tracker_.check_age(*held);
      }
    };
    return try_together(group_, fetch, accept_giving_up) ? ticket : std::nullopt;
  }

  void attach(Holder& holder) {
    if (const std::optional<Record> head = wait_for_head(0, Seconds(0)))
      reach(*head, [&](const Routes& /*routes*/, const Record& wanted) {
        holder.attach(wanted, reader_.version());
      });
  }

 private:
  friend Attempt;

  std::optional<Ticket> run_locked(Holder& holder);

  /// Runs work that may wait for the store, while the ranks stay in touch.
  void on_each_rank(const std::function<void()>& work) { run_with_keepalive(group_, ranks_, work); }

  void agree_on_request() {
    const VersionSelector& version = request_.version;
    version.check();
    ranks_ = agree(group_, "request", [&](WireWriter& out) {
      out.fixed(request_.kind);
      out.fixed(version.step.value_or(INT64_MIN));
      out.varint(version.sequence.value_or(0));
      out.sized(as_bytes(version.tag.value_or("")));
    });
  }

  std::optional<Record> wait_for_head(uint64_t after, Seconds timeout,
                                      const std::optional<Digest>& held = {}) {
    reader_.is_awaiting_news_ = timeout > Seconds(0);
    const ScopeExit stop_waiting([this] { reader_.is_awaiting_news_ = false; });
    return context_.background().run(
        [=, &tracker = tracker_] { return tracker.wait(after, timeout, held); });
  }

  Record current_head(Seconds timeout) {
    return context_.background().run([=, &tracker = tracker_] { return tracker.current(timeout); });
  }

  Record await_sequence(uint64_t sequence, Seconds timeout) {
    if (std::optional<Record> head = wait_for_head(sequence - 1, timeout)) return std::move(*head);
    if (request_.kind == Request::kCurrent) current_head(Seconds(0));
    if (context_.store().refusal()) throw_empty(context_);
    throw NotFound(concat(context_.store().name(), " does not offer version ", sequence, " yet"));
  }

  /// Waits for the followed tag to name other than the committed version, and sets `tag_` to it.
  std::optional<Record> await_move() {
    const auto deadline = deadline_after(request_.timeout);
    const std::optional<Record> head = request_.kind == Request::kCurrent
                                           ? current_head(request_.timeout)
                                           : wait_for_head(0, request_.timeout);
    if (!head) return std::nullopt;
    const std::string name = request_.version.tag.value_or("");
    reader_.is_awaiting_news_ = request_.timeout > Seconds(0);
    const ScopeExit stop_waiting([this] { reader_.is_awaiting_news_ = false; });
    for (const Seconds period(context_.store().is_local() ? 0.02 : 0.5);;) {
      try {
        tag_ = context_.background().run([name, stream = head->stream, &context = context_] {
          return read_tag(context, stream, name);
        });
        if (!tag_)
          reader_.delays_.report(
              concat(context_.store().name(), " has no tag ", quote(name), "; waiting for it"));
      } catch (const Unavailable& error) {
        reader_.delays_.report(concat(error.what(), "; trying again"));
      }
      if (tag_ && !tracker_.is_outdated(*tag_)) {
        tracker_.note_move(*tag_);
        if (!is_poll_ || tag_->version != reader_.settled().first) break;
      }
      tag_.reset();
      if (Clock::now() >= deadline) return is_poll_ ? std::nullopt : head;
      pause_for(std::min<Seconds>(period, deadline - Clock::now()));
    }
    return wait_for_head(0, Seconds(0)).value_or(*head);
  }

  /// The head from which this rank can reach the requested version. Empty if there is no news.
  std::optional<Record> await_head() {
    if (request_.follows_tag) return await_move();
    const auto& [tag, step, sequence] = request_.version;
    if (tag || step || (request_.kind == Request::kCurrent && !sequence))
      return current_head(request_.timeout);
    const Version own =
        request_.kind == Request::kNews ? reader_.settled().first.value_or(Version()) : Version();
    if (!sequence) return wait_for_head(own.sequence, request_.timeout, own.digest);
    // The head is read even for the committed version, since the stream may have been replaced.
    Record head = await_sequence(*sequence, request_.timeout);
    if (sequence == own.sequence && !is_replaced(own, head)) return std::nullopt;
    return head;
  }

  /// As `await_head`, for all ranks. If the request is for the newest version, the ranks settle on
  /// the newest that any rank has seen.
  std::optional<Record> await_common_head() {
    constexpr Seconds kLongestRelayLag{30};
    std::optional<Record> head;
    on_each_rank([&] { head = await_head(); });
    if (ranks_ != 1 && request_.follows_tag && on_any_rank(group_, head.has_value())) {
      on_each_rank([&] {
        if (!head) head = current_head(kLongestRelayLag);
      });
    }
    if (ranks_ == 1 || !request_.version.is_newest()) return head;
    const uint64_t own = head ? head->version.sequence : 0;
    const uint64_t newest = std::ranges::max(exchange_values(group_, own));
    if (newest == 0) return std::nullopt;
    request_.version.sequence = newest;
    on_each_rank([&] {
      if (own != newest) head = await_sequence(newest, kLongestRelayLag);
    });
    return head;
  }

  /// Whether the stream now has other weights under the number of `held`, as after a rollback.
  bool is_replaced(const Version& held, const Record& head) {
    if (head.version.sequence == held.sequence) return head.version.digest != held.digest;
    const std::vector<Record> kept = context_.background().run([=, &context = context_] {
      return read_kept_records(context, head.stream, {held.sequence});
    });
    // If the record is gone, a rollback may have undone the version, so it counts as replaced.
    return kept.empty() || kept.front().version.digest != held.digest;
  }

  /// Waits until the stream has an anchor or a new version. With no timeout, gives up once the
  /// trainer seems to have died.
  void await_anchor(const NeedsStart& error, const Record& head, Clock::time_point started) {
    constexpr Seconds kLongestStep{600};
    reader_.delays_.report(concat(error.what(), "; waiting for that anchor"));
    const bool has_timeout = is_poll_ || request_.timeout > Seconds(0);
    Backoff backoff(Seconds(0.05), Seconds(2));
    for (Seconds silence(0);;) {
      const Seconds left = has_timeout ? Seconds(request_.timeout - (Clock::now() - started))
                                       : kLongestStep - silence;
      if (left <= Seconds(0) && is_poll_) throw GaveUp();
      if (left <= Seconds(0)) throw NotFound(error.what());
      const Seconds pause = std::min(left, backoff.next());
      pause_for(pause);
      silence += pause;
      const Catalog catalog = context_.background().run(
          [stream = head.stream, &context = context_] { return read_catalog(context, stream); });
      if (std::ranges::any_of(catalog.links, &StoredLink::is_anchor) ||
          wait_for_head(head.version.sequence, Seconds(0)))
        return;
    }
  }

  Record find(const Routes& routes, const Record& head) {
    const VersionSelector& version = request_.version;
    if (version.is_newest() || version.sequence == head.version.sequence) return head;
    if (tag_) routes->add_tag(*tag_);
    Record found = tag_ ? *tag_ : context_.background().run([=] { return routes->find(version); });
    tracker_.note_move(found);
    if (version.tag) tag_ = found;
    return found;
  }

  /// The ranks settle on the latest move of a tag that any of them has seen.
  Record find_together(const Routes& routes, const Record& head) {
    constexpr int kMaxTries = 60;
    Record found;
    on_each_rank([&] { found = find(routes, head); });
    for (int tries = 0; ranks_ != 1 && request_.version.tag && tries < kMaxTries; ++tries) {
      const auto moves = std::ranges::minmax(exchange_values(group_, found.move));
      if (moves.min == moves.max) break;
      on_each_rank([&] {
        if (found.move == moves.max) return;
        pause_for(Seconds(tries == 0 ? 0 : 0.5));
        tag_.reset();
        found = find(routes, head);
      });
    }
    return found;
  }

  /// Calls `attempt` with the requested version's record, and again while an object is missing.
  /// Such an object was pruned meanwhile, is not visible yet, or is out of a relay's reach for now.
  void reach(Record head, const std::function<void(const Routes&, const Record&)>& attempt) {
    constexpr int kMaxTries = 7;
    const VersionSelector& version = request_.version;
    reader_.reporter_.note_stream_seen(head.version.time);
    const auto started = Clock::now();
    Backoff backoff(Seconds(context_.store().is_local() ? 0.01 : 0.1), Seconds(2));
    for (int tries = 1;; ++tries) {
      std::optional<Record> wanted;
      const auto find_and_attempt = [&] {
        const auto routes = std::make_shared<RouteFinder>(context_, head);
        routes->keep_in(reader_.downloads_);
        wanted = find_together(routes, head);
        const Record& record = wanted.value_or(head);
        agree(group_, "stream", [&](WireWriter& out) { out.fixed(record.version.digest); });
        attempt(routes, record);
      };
      const auto wait_or_give_up = [&](bool failed_here) {
        Seconds pause = backoff.next();
        std::optional<NeedsStart> unanchored;
        tag_.reset();  // A move deletes what only the earlier version needed.
        try {
          if (failed_here) throw;
        } catch (const NeedsStart& error) {
          if (!error.is_coming) throw;
          unanchored.emplace(error);
          tries = 0;
        } catch (const Unavailable& error) {
          reader_.delays_.report(concat(error.what(), "; trying again"));
          const Seconds waited = Clock::now() - started;
          if (is_poll_ && waited >= request_.timeout) throw GaveUp();
          if (is_poll_) pause = std::min(pause, request_.timeout - waited);
          if (!is_poll_ && waited >= std::min(error.timeout, patience_))
            throw StoreError(error.what());
        } catch (const NotFound&) {
          if (tries >= kMaxTries || ((version.step || version.tag) && !wanted)) throw;
        }
        on_each_rank([&] {
          unanchored ? await_anchor(*unanchored, head, started) : pause_for(pause);
          head = wait_for_head(0, Seconds(0)).value_or(head);
        });
      };
      if (try_together(group_, find_and_attempt, wait_or_give_up)) break;
    }
    reader_.delays_.clear(context_.store().name() + " has what was missing again");
  }

  /// Brings a host copy to `wanted`. Ranks on one host share the copy and hold its lock one at a
  /// time, so no collective may run meanwhile.
  Synced sync_host_copy(std::unique_ptr<Holder> copy, const Version& wanted) {
    const VersionSelector pinned =
        request_.version.tag ? request_.version : VersionSelector{.sequence = wanted.sequence};
    Synced synced;
    on_each_rank([&] {
      Fetch alone(reader_, {Request::kAfresh, {}, pinned}, nullptr, reader_.host_copy_repairs_);
      alone.tag_ = tag_;
      synced = alone.run_locked(*std::exchange(copy, nullptr)).value_or(Ticket()).synced;
      if (synced.version != wanted)
        throw Conflict(concat("version ", wanted.sequence, " changed while it was fetched"));
    });
    return synced;
  }

  Reader& reader_;
  const StreamContext& context_ = reader_.context_;
  HeadTracker& tracker_ = reader_.tracker_;
  Request request_;
  /// Whether "nothing new" is a fair answer while the store is unavailable.
  const bool is_poll_ =
      request_.kind == Request::kNews && (request_.version.is_newest() || request_.follows_tag);
  /// How long the store may be unavailable before a fetch that is past its timeout gives up. A
  /// caller that names no timeout is less likely to call again at once.
  const Seconds patience_ = request_.timeout > Seconds(0)
                                ? std::max(is_poll_ ? Seconds(0) : request_.timeout, Seconds(0.5))
                                : (is_poll_ ? Seconds(1.5) : Seconds::max());
  Group alone_;
  Group& group_;
  size_t ranks_ = 1;
  Repairs& repairs_;
  bool has_noted_repair_ = false;
  std::optional<Record> tag_;  ///< The requested tag, once it has been read.
};

/// One try at start-up, catch-up or repair. The attempt first assumes that the weights hold the
/// believed version, since preparing proves that anyway, and measures them only if it must.
class Reader::Attempt {
 public:
  Attempt(Fetch& fetch, Holder& holder, const Fetch::Routes& routes,
          const std::optional<Holder::Note>& note, uint64_t epoch)
      : fetch_(fetch), holder_(holder), routes_(routes), note_(note), epoch_(epoch) {}

  Ticket run(const Record& wanted, const std::optional<Version>& committed) {
    const auto started = Clock::now();
    holder_.attach(wanted, committed);
    if (reader_.settled().second != epoch_) throw Overtaken();
    const std::optional<Version>& believed = note_ ? note_->version : committed;
    Synced synced = catch_up(wanted.version, believed);
    if (believed && believed->digest != wanted.version.digest && !synced.repaired)
      fetch_.repairs_.clear();
    read_weights([&] { holder_.finish(synced, reader_.tracker_.highest()); });
    if (reader_.settled().second != epoch_) throw Overtaken();
    synced.download = downloading_;
    synced.prepare = Clock::now() - started - downloading_;
    return {synced, epoch_, wanted.stream};
  }

 private:
  /// Runs `work`, which a commit may have to wait for. While a commit is expected, callers keep
  /// downloads outside `work`, so that no pause includes a download.
  void read_weights(const std::function<void()>& work) {
    note_ ? work() : reader_.read_weights(epoch_, work);
  }

  Synced catch_up(const Version& wanted, const std::optional<Version>& believed) {
    if (believed) routes_->expect_start(believed->sequence);
    std::optional<Synced> synced;
    std::string mismatch;
    if (believed && believed->digest != wanted.digest && holder_.is_trusted()) {
      const auto accept_mismatch = [&](bool failed_here) {
        synced.reset();
        try {
          if (failed_here) throw;
        } catch (const WrongBase& error) {
          mismatch = error.finding;
        } catch (const BaseMismatch& error) {
          mismatch = error.what();
        }
      };
      try_together(
          fetch_.group_, [&] { synced = go_from(believed->digest, wanted); }, accept_mismatch);
    }
    const std::optional<Digest> held = synced ? std::nullopt : measure(believed);
    std::string damage = holder_.describe_damage();
    if (damage.empty() && !synced && believed && held != believed->digest) {
      damage = !mismatch.empty() ? mismatch
               : held            ? concat("their digest is ", short_hex(*held))
                                 : "they are missing or unreadable";
    }
    if (!damage.empty()) note_repair(believed, damage);
    if (!synced) synced = go_from(held, wanted);
    synced->repaired = !damage.empty();
    return *synced;
  }

  std::optional<Digest> measure(const std::optional<Version>& believed) {
    std::optional<Digest> held;
    read_weights([&] {
      held = holder_.measure();
      // If the digest is wrong, neither the version nor an update built on it can be trusted.
      if (!note_ && believed && held != believed->digest) epoch_ = reader_.forget();
    });
    return held;
  }

  void note_repair(const std::optional<Version>& believed, const std::string& damage) {
    // A fetch that has to try again finds the same damage again.
    if (std::exchange(fetch_.has_noted_repair_, true)) return;
    const std::string version =
        believed ? concat("version ", believed->sequence, " (step ", believed->step, ")")
                 : "the last version";
    fetch_.repairs_.note(context_, concat("the weights are no longer ", version, ": ", damage));
  }

  Synced go_from(const std::optional<Digest>& held, const Version& wanted) {
    if (std::unique_ptr<Holder> copy = holder_.host_copy()) {
      const Synced synced = fetch_.sync_host_copy(std::move(copy), wanted);
      downloading_ += synced.download;
      decode({});
      return synced;
    }
    while (true) {
      const std::optional<Digest> start = holder_.needs_anchor() ? std::nullopt : held;
      const std::vector<Patch> patches = download(start, wanted);
      if (!patches.empty() && !prepare(patches)) continue;
      if (start && holder_.needs_anchor()) continue;
      const bool from_anchor = !patches.empty() && !patches.front().base();
      return {wanted, routes_->downloaded(), patches.size() - (from_anchor ? 1 : 0), from_anchor};
    }
  }

  /// A large patch may still be arriving when this returns, but only for a lone rank.
  std::vector<Patch> download(const std::optional<Digest>& held, const Version& wanted) {
    const auto started = Clock::now();
    const RouteFinder::Needs needs = holder_.needs();
    const bool at_once = needs || fetch_.ranks_ > 1 || (!note_ && reader_.expects_commit());
    std::vector<Patch> patches;
    fetch_.on_each_rank([&] {
      patches = context_.background().run([=, routes = routes_] {
        return at_once ? routes->fetch(held, wanted, needs) : routes->start_fetch(held, wanted);
      });
    });
    downloading_ += Clock::now() - started;
    return patches;
  }

  void decode(const std::vector<Patch>& patches) {
    read_weights([&] { fetch_.group_.together([&] { holder_.prepare(patches); }); });
  }

  /// Decodes the patches while their remaining chunks arrive. Returns false if a chunk is bad.
  bool prepare(const std::vector<Patch>& patches) {
    bool is_done = false;
    std::exception_ptr mismatch;
    // A failure that may be the download's fault is judged once the download has ended.
    const auto decode_early = [&] {
      try {
        decode(patches);
        is_done = true;
      } catch (const Overtaken&) {  // NOLINT(bugprone-empty-catch)
      } catch (const BaseMismatch&) {
        mismatch = std::current_exception();
      } catch (const Error& error) {
        if (!is_bad_data(error) && error.kind() != ErrorKind::kStoreError) throw;
      }
    };
    if (routes_->is_fetching() &&
        !context_.background().run([routes = routes_] { return routes->finish_fetch(); },
                                   decode_early))
      return false;
    if (mismatch) std::rethrow_exception(mismatch);
    if (!is_done) decode(patches);
    return true;
  }

  Fetch& fetch_;
  Reader& reader_ = fetch_.reader_;
  const StreamContext& context_ = reader_.context_;
  Holder& holder_;
  const Fetch::Routes& routes_;
  const std::optional<Holder::Note>& note_;
  uint64_t epoch_;
  Seconds downloading_{0};
};

std::optional<Reader::Ticket> Reader::Fetch::run_locked(Holder& holder) {
  std::optional<Record> head = await_common_head();
  if (!head) return std::nullopt;
  const std::optional<Holder::Note> note = holder.lock();
  if (note) tracker_.remember_moves(note->stream, note->moves);
  // Another process may have synced the same files to a later move meanwhile.
  if (tag_ && tracker_.is_outdated(*tag_)) tag_.reset();
  if (note && note->stream == head->stream && note->highest > head->version.sequence) {
    // Either another process has synced past the head that we read, or the store was rolled back.
    tracker_.remember(note->stream, note->highest, note->version);
    head = current_head(Seconds(0));
  }
  if (request_.expires_tickets) {
    const std::scoped_lock lock(reader_.mutex_);
    ++reader_.epoch_;
  }
  std::optional<Ticket> ticket;
  reach(*head, [&](const Routes& routes, const Record& wanted) {
    for (ticket.reset(); !ticket;) {
      auto [committed, epoch] = reader_.settled();
      if (request_.kind == Request::kAfresh) committed.reset();
      if (request_.kind == Request::kNews && committed == wanted.version) return;
      try {
        ticket = Attempt(*this, holder, routes, note, epoch).run(wanted, committed);
      } catch (const Overtaken&) {  // NOLINT(bugprone-empty-catch): the loop starts again.
      }
    }
  });
  reader_.downloads_.clear();
  if (ticket) reader_.offered_epoch_ = ticket->epoch;
  return ticket;
}

std::optional<Reader::Ticket> Reader::fetch(Holder& holder, Request request) {
  request.follows_tag = !followed_tag_.empty() && request.version.is_newest();
  if (request.follows_tag) request.version.tag = followed_tag_;
  std::optional<Ticket> ticket;
  reporter_.start();
  reporter_.watch([&] { ticket = Fetch(*this, request, group_.get(), repairs_).run(holder); });
  return ticket;
}

void Reader::attach(Holder& holder) {
  const auto lock = fetching_.acquire();
  Fetch(*this, {Request::kCurrent}, nullptr, repairs_).attach(holder);
}

}  // namespace weightpulse
