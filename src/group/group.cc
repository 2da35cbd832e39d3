#include <weightpulse/error.h>
#include <weightpulse/group.h>

#include <algorithm>

#include "base/error.h"
#include "base/text.h"

namespace weightpulse {

// A rank that fails anywhere in `together` takes part in one more exchange, with its error as the
// message. That exchange pairs with whichever exchange the other ranks reach next, so all ranks
// leave at the same point.

Group::Group()
    : ranks_{0, [](ByteView own) { return std::vector<Bytes>{Bytes(own.begin(), own.end())}; }} {}

Group::Group(Ranks ranks) : ranks_(std::move(ranks)) {
  if (!ranks_.all_gather) throw InvalidArgument("the ranks have no all_gather");
}

std::vector<Bytes> Group::gather(ByteView own, uint8_t error_kind) {
  Bytes message(own.begin(), own.end());
  message.push_back(error_kind);
  // If the gather itself throws, there is no way left to tell the other ranks.
  state_ = State::kFailedHere;
  std::vector<Bytes> messages = ranks_.all_gather(message);
  if (ranks_.rank >= messages.size() || std::ranges::any_of(messages, &Bytes::empty))
    throw InvalidArgument("all_gather must return the bytes of every rank");
  return messages;
}

std::vector<Bytes> Group::exchange(ByteView own) {
  std::vector<Bytes> messages = gather(own, 0);
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const uint8_t kind = messages[rank].back();
    messages[rank].pop_back();
    if (kind == 0) continue;
    state_ = State::kFailedElsewhere;
    throw_error(static_cast<ErrorKind>(kind), concat("rank ", rank, ": ", as_text(messages[rank])));
  }
  state_ = State::kWorking;
  return messages;
}

void Group::together(const std::function<void()>& work) {
  const auto announce = [&](ErrorKind kind, std::string_view message) {
    if (state_ == State::kWorking) gather(as_bytes(message), static_cast<uint8_t>(kind));
  };
  state_ = State::kWorking;
  try {
    work();
    exchange();
  } catch (const Error& error) {
    announce(error.kind(), error.what());
    throw;
  } catch (const std::exception& error) {
    announce(ErrorKind::kCancelled, error.what());
    throw;
  } catch (...) {
    announce(ErrorKind::kCancelled, "an unknown exception");
    throw;
  }
}

}  // namespace weightpulse
