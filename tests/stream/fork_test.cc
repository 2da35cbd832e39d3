// The children here start no threads, which ThreadSanitizer forbids. tests/python/test_forks.py has
// those that do.
#include <sys/wait.h>
#include <unistd.h>

#include <list>

#include "base/clock.h"
#include "base/task.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// Whether `work` returns true in a forked child. One that hangs is ended by its alarm.
bool holds_in_a_child(const std::function<bool()>& work) {
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    ::_exit(work() ? 0 : 1);
  }
  int status = -1;
  ::waitpid(child, &status, 0);
  return status == 0;
}

void repeat_on_a_thread(std::list<Task>& tasks, const std::function<void()>& work) {
  tasks.emplace_back([work] {
    while (true) {
      check_interrupt();
      work();
    }
  });
}

TEST(Forks, AChildFindsEveryBriefMutexFreeAndItsDataWhole) {
  BriefMutex outer;
  BriefMutex inner;
  BriefCondition changed;
  int begun = 0;
  int ended = 0;
  std::list<Task> tasks;
  for (int i = 0; i < 2; ++i) {
    repeat_on_a_thread(tasks, [&] {
      const std::scoped_lock lock(outer);
      ++begun;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      const std::scoped_lock nested(inner);
      ++ended;
      changed.notify_all();
    });
    repeat_on_a_thread(tasks, [&] {
      std::unique_lock lock(inner);
      wait_until(changed, lock, [] { return false; });
    });
  }
  for (int i = 0; i < 50; ++i) {
    ASSERT_TRUE(holds_in_a_child([&] {
      const std::scoped_lock lock(outer);
      const std::scoped_lock nested(inner);
      changed.notify_all();
      changed.notify_all();
      return begun == ended;
    }));
  }
}

TEST(Forks, AThreadMayForkWithinItsOwnDelay) {
  const ForkDelay delay;
  EXPECT_TRUE(holds_in_a_child([] { return holds_in_a_child([] { return true; }); }));
}

TEST(Forks, AChildWorksOrIsToldWhateverTheOtherThreadsWereDoing) {
  const auto store = memory_store();
  Trainer trainer(2000);
  Publisher publisher(store);
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model(), {.stream = {.execution = {1}}});
  const StreamUpdate update = worker.subscriber.fetch_current();
  std::list<Task> tasks;
  for (int i = 0; i < 2; ++i) repeat_on_a_thread(tasks, [&] { update.commit(); });
  repeat_on_a_thread(tasks, [&] { std::ignore = worker.subscriber.version(); });
  repeat_on_a_thread(tasks, [&] { store->put("spare", BlobView(Bytes(100'000))); });
  repeat_on_a_thread(tasks, [&] { std::ignore = publisher.backlog(); });
  const auto works_or_says_why = [](const std::function<void()>& call) {
    const std::string error = error_of(call);
    return error == "no error" || error.find("fork") != std::string::npos;
  };
  for (int i = 0; i < 100; ++i) {
    ASSERT_TRUE(holds_in_a_child([&] {
      return store->get("head", {}) && works_or_says_why([&] { update.commit(); }) &&
             works_or_says_why([&] { worker.subscriber.sync(); }) &&
             error_of([&] { std::ignore = publisher.backlog(); }).ends_with("in this process");
    }));
  }
}

TEST(Forks, AChildFetchesWhileItsParentWasReadingAnUpdate) {
  const auto store = memory_store();
  Trainer trainer;
  Publisher publisher(store);
  train(publisher, trainer, 1);
  Worker worker(store, trainer.model(), {.stream = {.execution = {1}}});
  const StreamUpdate update = worker.subscriber.fetch_current();
  update.commit();
  train(publisher, trainer, 1, 1);
  const std::string name = update.changed_tensors().front();
  std::list<Task> tasks;
  repeat_on_a_thread(tasks, [&] { std::ignore = update.changes(name); });
  for (int i = 0; i < 20; ++i) {
    ASSERT_TRUE(holds_in_a_child([&] {
      worker.subscriber.sync();
      return worker.model == trainer.model();
    }));
  }
}

}  // namespace
}  // namespace weightpulse::test
