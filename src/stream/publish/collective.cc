#include "stream/publish/collective.h"

#include "base/text.h"

namespace weightpulse {
namespace {

template <int Kind = static_cast<int>(ErrorKind::kCancelled)>
[[noreturn]] void throw_error(int kind, const std::string& message) {
  if constexpr (Kind > static_cast<int>(ErrorKind::kInvalidArgument)) {
    if (kind != Kind) throw_error<Kind - 1>(kind, message);
  }
  throw ErrorOf<static_cast<ErrorKind>(Kind)>(message);
}

}  // namespace

std::vector<Bytes> together(const Ranks& ranks, const std::function<void(WireWriter&)>& step) {
  // A message ends in the kind of its error, or in 0.
  Buffer<uint8_t> message;
  WireWriter out(message);
  std::exception_ptr failure;
  try {
    step(out);
    out.fixed<uint8_t>(0);
  } catch (const std::exception& error) {
    failure = std::current_exception();
    const auto* ours = dynamic_cast<const Error*>(&error);
    message.clear();
    message.append(as_bytes(error.what()));
    out.fixed(static_cast<uint8_t>(ours != nullptr ? ours->kind() : ErrorKind::kCancelled));
  }
  std::vector<Bytes> messages = ranks.all_gather(message);
  if (failure) std::rethrow_exception(failure);
  if (ranks.rank >= messages.size() || std::ranges::any_of(messages, &Bytes::empty))
    throw InvalidArgument("all_gather must return the bytes of every rank");
  for (size_t rank = 0; rank < messages.size(); ++rank) {
    const uint8_t kind = messages[rank].back();
    messages[rank].pop_back();
    if (kind != 0) throw_error(kind, concat("rank ", rank, ": ", as_text(messages[rank])));
  }
  return messages;
}

}  // namespace weightpulse
