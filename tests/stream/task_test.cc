#include "base/task.h"

#include <gmock/gmock.h>
#include <unistd.h>

namespace weightpulse::test {
namespace {

TEST(Task, GivesItsThreadToMoreWorkUntilItIsStopped) {
  std::vector<int> threads;
  const std::function<void()> note = [&] { threads.push_back(::gettid()); };
  Task task(note, Seconds(600));
  task.await();
  std::function<void()> work = [] { throw std::range_error("failed"); };
  ASSERT_TRUE(task.restart(work));
  EXPECT_THROW(task.await(), std::range_error);
  ASSERT_TRUE(task.restart(work = note));
  task.await();
  EXPECT_THAT(threads, testing::ElementsAre(testing::Ne(::gettid()), threads.front()));
  task.stop();
  EXPECT_FALSE(task.restart(work = note));
}

TEST(Task, TakesNoWorkWhileItIsBusy) {
  Task task([] { pause_for(Seconds(600)); }, Seconds(600));
  std::function<void()> work = [] {};
  EXPECT_FALSE(task.restart(work));
  EXPECT_TRUE(work);
}

}  // namespace
}  // namespace weightpulse::test
