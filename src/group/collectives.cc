#include "group/collectives.h"

#include "base/task.h"
#include "base/text.h"

namespace weightpulse {

std::vector<Bytes> exchange_written(Group& group, const std::function<void(WireWriter&)>& write) {
  Buffer<uint8_t> message;
  WireWriter out(message);
  write(out);
  return group.exchange(message);
}

bool on_any_rank(Group& group, bool own) {
  return std::ranges::max(exchange_values<uint8_t>(group, own ? 1 : 0)) != 0;
}

size_t agree(Group& group, std::string_view what, const std::function<void(WireWriter&)>& write) {
  const std::vector<Bytes> all = exchange_written(group, write);
  const auto odd = std::ranges::adjacent_find(all, std::not_equal_to());
  if (odd != all.end())
    throw InvalidArgument(
        concat("rank ", odd - all.begin() + 1, " has another ", what, " than rank 0"));
  return all.size();
}

void run_with_keepalive(Group& group, size_t size, const std::function<void()>& work) {
  if (size == 1) {
    work();
    return;
  }
  // The other ranks hear of a failure before the task stops, since stopping may take a while.
  Task task(work);
  group.together([&] {
    for (bool is_running = true; is_running;) {
      const bool has_ended = task.wait(kGroupPoll);
      if (const std::exception_ptr failure = task.failure()) std::rethrow_exception(failure);
      is_running = on_any_rank(group, !has_ended);
    }
  });
}

bool try_together(Group& group, const std::function<void()>& work,
                  const std::function<void(bool failed_here)>& recover) {
  try {
    group.together(work);
    return true;
  } catch (...) {
    // Ranks may have failed in different ways, and must all go the same way from here.
    group.together([&, failed_here = group.failed_here()] { recover(failed_here); });
    return false;
  }
}

std::optional<std::string> tolerate(Group& group, bool (*is_tolerable)(const Error&),
                                    const std::function<void()>& work) {
  std::optional<std::string> message;
  try_together(group, work, [&](bool /*failed_here*/) {
    try {
      throw;
    } catch (const Error& error) {
      if (!is_tolerable(error)) throw;
      message = error.what();
    }
  });
  return message;
}

}  // namespace weightpulse
