#include "stream/publish/parts.h"

#include <utility>

#include "base/parallel.h"

namespace weightpulse {

Parts::Open& Parts::open_part() {
  if (room_ != 0) return parts_.back();
  // A record lists every part, so later parts are larger: 100 GB take 25 parts.
  room_ = is_early_ ? std::max<uint64_t>(written_ / 2 / kFirstBytes, 1) * kFirstBytes : UINT64_MAX;
  Open& part = parts_.emplace_back();
  part.upload = std::make_unique<Upload>(context_);
  part.index = parts_.size() - 1;
  part.missing = room_;
  return part;
}

Sink Parts::sink() {
  return Sink([this](ByteView bytes) {
    std::vector<Sink::Copy> copies;
    while (!bytes.empty()) {
      Open& part = open_part();
      const ByteView some = bytes.first(std::min<uint64_t>(bytes.size(), room_));
      copies.emplace_back(
          [this, &part, size = some.size(), copy = part.upload->sink().place(some)] {
            copy();
            if (part.missing.fetch_sub(size) != size) return;
            close(part);
            const std::scoped_lock lock(mutex_);
            if (!sender_) sender_.emplace([this] { store_closed(); });
          });
      bytes = bytes.subspan(some.size());
      written_ += some.size();
      room_ -= some.size();
    }
    return Sink::all_of(std::move(copies));
  });
}

void Parts::close(Open& part) {
  part.upload->finish();
  const std::scoped_lock lock(mutex_);
  names_.resize(std::max(names_.size(), part.index + 1));
  names_[part.index] = part.upload->ref(number_);
  closed_.push_back(std::move(part.upload));
  changed_.notify_all();
}

const std::vector<ObjectRef>& Parts::finish() {
  if (std::exchange(room_, 0) != 0) close(parts_.back());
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
