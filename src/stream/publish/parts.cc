#include "stream/publish/parts.h"

#include <utility>

#include "base/parallel.h"

namespace weightpulse {

void Parts::append(ByteView bytes) {
  while (!bytes.empty()) {
    if (!open_) {
      open_ = std::make_unique<Upload>(context_);
      // A record lists every part, so later parts are larger: 100 GB take 25 parts.
      room_ =
          is_early_ ? std::max<uint64_t>(written_ / 2 / kFirstBytes, 1) * kFirstBytes : UINT64_MAX;
    }
    const ByteView some = bytes.first(std::min<uint64_t>(bytes.size(), room_));
    open_->append(some);
    bytes = bytes.subspan(some.size());
    written_ += some.size();
    room_ -= some.size();
    if (room_ != 0) continue;
    close_part();
    if (!sender_) sender_.emplace([this] { store_closed(); });
  }
}

void Parts::close_part() {
  open_->finish();
  names_.push_back(open_->ref(number_));
  const std::scoped_lock lock(mutex_);
  closed_.push_back(std::move(open_));
  changed_.notify_all();
}

const std::vector<ObjectRef>& Parts::finish() {
  if (open_) close_part();
  const std::scoped_lock lock(mutex_);
  is_finished_ = true;
  changed_.notify_all();
  return names_;
}

/// Uploads the parts as they are closed, until the writing has ended.
void Parts::store_closed() {
  while (true) {
    std::unique_lock lock(mutex_);
    wait_until(changed_, lock, [&] { return is_finished_ || !closed_.empty(); });
    std::vector<std::unique_ptr<Upload>> ready = std::exchange(closed_, {});
    lock.unlock();
    if (ready.empty()) return;
    parallel_for(ready.size(), MonitoredStore::kConnections, [&](size_t i, unsigned /*worker*/) {
      std::exchange(ready[i], nullptr)->send(context_.store(), number_);
    });
  }
}

void Parts::store() {
  if (sender_) {
    sender_->await();
  } else {
    store_closed();
  }
}

}  // namespace weightpulse
