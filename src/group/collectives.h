#pragma once

#include <weightpulse/error.h>
#include <weightpulse/execution.h>
#include <weightpulse/group.h>

#include <optional>

#include "base/wire.h"

namespace weightpulse {

// Every rank calls each of these, within Group::together.

/// The longest that a rank waits by itself before it joins the others in an exchange. Backends end
/// a job whose collective stays open for too long.
inline constexpr Seconds kGroupPoll{0.1};

/// Gives every rank what `write` wrote on each.
std::vector<Bytes> exchange_written(Group& group, const std::function<void(WireWriter&)>& write);

/// Gives every rank each rank's `own` value, which must be trivially copyable.
template <typename T>
std::vector<T> exchange_values(Group& group, const T& own) {
  std::vector<T> all;
  for (const Bytes& bytes : exchange_written(group, [&](WireWriter& out) { out.fixed(own); }))
    all.push_back(WireReader(bytes).fixed<T>());
  return all;
}

bool on_any_rank(Group& group, bool own);

/// Throws InvalidArgument, naming `what`, unless all ranks write the same. Returns the rank count.
size_t agree(Group& group, std::string_view what, const std::function<void(WireWriter&)>& write);

/// Runs work that may wait for a store. If `size`, the number of ranks, is over 1, the work runs on
/// a thread while the ranks keep exchanging short messages, so that no collective times out.
void run_with_keepalive(Group& group, size_t size, const std::function<void()>& work);

/// Runs `work` together, and returns whether it succeeded. If it fails, every rank calls `recover`
/// from a handler of the exception, and whatever `recover` throws fails all ranks.
bool try_together(Group& group, const std::function<void()>& work,
                  const std::function<void(bool failed_here)>& recover);

/// Runs `work` together. If it fails only with errors that `is_tolerable` accepts, every rank gets
/// a message in place of the exception.
std::optional<std::string> tolerate(Group& group, bool (*is_tolerable)(const Error&),
                                    const std::function<void()>& work);

}  // namespace weightpulse
