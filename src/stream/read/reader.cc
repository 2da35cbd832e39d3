#include "stream/read/reader.h"

#include <unistd.h>

#include "base/scope_exit.h"
#include "base/text.h"
#include "stream/fleet/lineage.h"
#include "stream/log/tags.h"

namespace weightpulse {
namespace {

SubscriberOptions reporting_options(SubscriberOptions options, const Group* group) {
  if (group != nullptr && group->rank() != 0) options.name.clear();
  return options;
}

}  // namespace

/// Holds exclusive access to the weights while it lives. Waiting commits go before readers.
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

Reader::Reader(std::shared_ptr<Store> store, SubscriberOptions options, const fs::path& folder,
               std::shared_ptr<Group> group)
    : group_(std::move(group)),
      followed_tag_(options.tag),
      reporter_(store, reporting_options(options, group_.get())),
      context_(std::move(store), std::move(options.stream)),
      tracker_(context_, options.max_age),
      // A local store is as quick to read as a copy would be, so its downloads are not kept.
      downloads_(context_.store().is_local()
                     ? fs::path()
                     : local_path(options.downloads.empty() ? folder : options.downloads)),
      delays_(context_.logger()) {
  if (!followed_tag_.empty()) tag_key(followed_tag_);
}

void Reader::keep_to(const Holder::Note& note, std::string remedy) {
  tracker_.set_remedy(std::move(remedy));
  tracker_.remember(note.stream, note.highest, note.version);
  tracker_.remember_moves(note.stream, note.moves);
}

void Reader::stop_download() {
  context_.background().stop();
  reporter_.stop();
}

void Reader::read_weights(uint64_t epoch, const std::function<void()>& work) {
  const Using reading(*this, Use::kReading);
  if (epoch_ != epoch) throw Overtaken();
  const InterruptScope scope([this, outer = interrupt_check()] {
    if (outer) outer();
    if (waiting_commits_ != 0) throw Overtaken();
  });
  work();
}

void Reader::commit(Ticket& ticket, const std::function<void()>& write) {
  std::optional<Using> writing;
  std::unique_lock lock(mutex_);
  check_not_abandoned();
  using_process_ = ::getpid();
  ++waiting_commits_;
  lock.unlock();
  {
    const ScopeExit stop_waiting([this] { --waiting_commits_; });
    writing.emplace(*this, Use::kWriting);
  }
  lock.lock();
  if (ticket.epoch != epoch_) {
    throw Conflict(concat("the update to version ", ticket.synced.version.sequence,
                          " is stale, since another commit or fetch came after it; fetch again"));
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
    reporter_.note_version(ticket.stream, version.sequence, digest, ticket.synced.pause,
                           ticket.synced.bytes);
}

uint64_t Reader::forget() {
  const std::scoped_lock lock(mutex_);
  version_.reset();
  reporter_.note_no_version();
  return ++epoch_;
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
