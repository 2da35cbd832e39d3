#include <weightpulse/internal/updater.h>

#include <deque>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "control/messages.h"
#include "support/cluster.h"

namespace weightpulse::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

/// An updater over an engine that only answers as one does. tests/engines has real ones.
class Updating : public testing::Test {
 protected:
  Updating() { train(publisher, trainer, 3); }

  void start(json settings) {
    settings["url"] = folder / "run";
    updater.reset();
    updater = std::make_unique<Updater>(UpdaterOptions{
        settings.dump(), "server",
        [this](const std::string& method, const std::string& request) {
          return json::array({answer(method, json::parse(request))}).dump();
        },
        [this](ErrorKind /*kind*/, const std::string& /*message*/) { has_given_up = true; },
        [](const std::string& /*message*/) {}});
  }

  json answer(const std::string& method, const json& request) {
    const std::scoped_lock lock(mutex);
    const std::string stage = request.value("prove", false) ? "prove" : method;
    if (auto& queued = faults[stage]; !queued.empty()) {
      const json fault = queued.front();
      queued.pop_front();
      return fault;
    }
    if (stage == "state") return {{"is_held", is_held}, {"pause", 0.5}};
    if (stage == "hold") is_held = true;
    if (stage == "commit") {
      is_held = false;
      commits.push_back(
          concat(request.at("label").get<std::string>(), is_complete ? " whole" : ""));
    }
    if (method != "fetch") return json::object();
    is_complete = request.at("complete");
    json reply = json_of(ServerUpdate{{{request.at("sequence")}}});
    reply["proof"]["reloaded"] = reloaded;
    const bool is_slow = request["sequence"] == slow.load() ||
                         (stage == "prove" && request["sequence"] == slow_proof.load());
    reply.update({{"ready", !is_slow},
                  {"writes", true},
                  {"engine_seconds", 0},
                  {"was_overwritten", was_overwritten.load()}});
    return reply;
  }

  void fail(const std::string& stage, const Error& error, bool is_unproved, size_t times = 1) {
    json fault = json_of(error);
    fault["is_unproved"] = is_unproved;
    const std::scoped_lock lock(mutex);
    faults[stage].assign(times, fault);
  }

  static void await(const std::function<bool()>& condition) {
    const auto deadline = deadline_after(Seconds(30));
    while (!condition() && Clock::now() < deadline) pause_for(Seconds(0.002));
    ASSERT_TRUE(condition());
  }
  json status() { return json::parse(updater->status()); }
  void await_version(uint64_t sequence) {
    await([&] { return status()["version"]["sequence"] == sequence; });
  }
  uint64_t aim(const json& call) { return updater->aim(call.dump()); }
  std::string outcome(uint64_t ticket) {
    await([&] { return updater->outcome(ticket).has_value(); });
    const json reply = json::parse(updater->outcome(ticket).value_or("{}"));
    return reply.contains("kind") ? concat(reply["kind"], reply["error"])
                                  : reply["info"]["version"]["sequence"].dump();
  }
  std::vector<std::string> written() {
    const std::scoped_lock lock(mutex);
    return commits;
  }

  TemporaryFolder folder;
  Trainer trainer;
  Publisher publisher{open_store((folder / "run").native())};
  std::mutex mutex;
  std::map<std::string, std::deque<json>> faults;
  std::vector<std::string> commits;
  bool is_held = false;
  bool is_complete = false;
  std::atomic<uint64_t> slow = 0;  ///< The fetch of this version does not end.
  std::atomic<uint64_t> slow_proof = 0;
  std::vector<std::string> reloaded;
  std::atomic<bool> was_overwritten = false;
  std::atomic<bool> has_given_up = false;
  std::unique_ptr<Updater> updater;
};

TEST_F(Updating, WaitsToBeToldUnlessItFollows) {
  start(json::object());
  EXPECT_EQ(status()["ready"], true);
  EXPECT_EQ(outcome(aim({{"sequence", 2}})), "2");
  slow = 3;
  start({{"follow", true}});
  EXPECT_EQ(status()["ready"], false);
  slow = 0;
  await_version(3);
  EXPECT_THAT(written(), ElementsAre("2", "3"));
  EXPECT_TRUE(publisher.wait_for(3, 1, Seconds(30)));
  EXPECT_EQ(publisher.workers().front().pause, Seconds(0.5));
}

TEST_F(Updating, NeverWritesATargetThatWasReplaced) {
  start(json::object());
  slow = 3;
  const uint64_t first = aim({{"sequence", 3}});
  const uint64_t second = aim({{"sequence", 2}});
  EXPECT_THAT(outcome(first), HasSubstr("a later call"));
  EXPECT_EQ(outcome(second), "2");
  EXPECT_THAT(written(), ElementsAre("2"));
}

TEST_F(Updating, CallsForOneTargetAllSucceed) {
  start(json::object());
  for (const json& call : {json{{"sequence", 3}}, json{{"follow", true}}}) {
    slow = 3;
    const uint64_t first = aim(call);
    const uint64_t second = aim(call);
    slow = 0;
    EXPECT_EQ(outcome(first), "3");
    EXPECT_EQ(outcome(second), "3");
  }
}

TEST_F(Updating, ACallThatFailsLeavesTheTargetAsItWas) {
  start({{"follow", true}});
  await_version(3);
  EXPECT_THAT(outcome(aim({{"sequence", 9}, {"timeout", 0.1}})), HasSubstr("NotFound"));
  EXPECT_THAT(outcome(aim({{"sequence", 1}, {"digest", "00"}})), HasSubstr("other weights"));
  EXPECT_THAT(outcome(aim({{"follow", true}, {"stream_id", "00"}})), HasSubstr("another stream"));
  train(publisher, trainer, 1);
  await_version(4);
  EXPECT_THAT(written(), ElementsAre("3", "4"));
}

TEST_F(Updating, AFailedWriteOrProofIsFollowedByOneCompleteLoad) {
  start(json::object());
  fail("commit", IoError("broken"), true);
  EXPECT_EQ(outcome(aim({{"sequence", 1}})), "1");
  fail("prove", BaseMismatch("altered"), false);
  EXPECT_EQ(outcome(aim({{"sequence", 2}})), "2");
  EXPECT_THAT(written(), ElementsAre("1 whole", "2", "2 whole"));
}

TEST_F(Updating, UnprovedMemoryIsUnreadyAndUnreportedUntilItIsProved) {
  start({{"sequence", 2}});
  await_version(2);
  slow = 2;
  fail("commit", IoError("broken"), true, 2);
  EXPECT_THAT(outcome(aim({{"sequence", 3}})), HasSubstr("stays paused"));
  EXPECT_EQ(status()["ready"], false);
  EXPECT_THAT(updater->metrics(), HasSubstr(R"(error="IoError"} 1)"));
  await([&] { return publisher.workers().front().sequence == 0; });
  slow = 0;
  await_version(2);
  EXPECT_EQ(status()["error"], nullptr);
}

TEST_F(Updating, WeightsThatSomebodyReplacedAreProvedAgain) {
  start({{"sequence", 2}});
  await_version(2);
  {
    const std::scoped_lock lock(mutex);
    is_held = true;
    faults["commit"] = {{{"is_stale", true}}};
  }
  await([&] { return status()["updates"] == 2; });
  EXPECT_THAT(written(), ElementsAre("2", "2"));
}

TEST_F(Updating, ARestartEndsTheReportOfTheLastRun) {
  start(json::object());
  await([&] { return !publisher.workers().empty(); });
  EXPECT_EQ(publisher.workers().front().sequence, 0);
}

TEST_F(Updating, AWayBackEndsTheReportOfTheLaterVersion) {
  start({{"sequence", 3}});
  ASSERT_TRUE(publisher.wait_for(3, 1, Seconds(30)));
  slow_proof = 1;
  aim({{"sequence", 1}});
  await([&] { return publisher.workers().front().sequence == 0; });
  slow_proof = 0;
  await_version(1);
}

TEST_F(Updating, AProofThatCannotEndLeavesTheServerUnready) {
  start({{"sequence", 2}});
  await_version(2);
  slow = 2;
  fail("prove", Conflict("asleep"), false);
  EXPECT_THAT(outcome(aim({{"sequence", 3}})), HasSubstr("asleep"));
  EXPECT_EQ(status()["ready"], false);
}

TEST_F(Updating, UnreadableMemoryThatWasReplacedIsLoadedWhole) {
  reloaded = {"packed"};
  start({{"sequence", 1}});
  await_version(1);
  EXPECT_EQ(outcome(aim({{"sequence", 2}})), "2");
  was_overwritten = true;
  EXPECT_EQ(outcome(aim({{"sequence", 3}})), "3");
  EXPECT_THAT(written(), ElementsAre("1", "2", "3 whole"));
}

TEST_F(Updating, OnlyAFirstVersionThatCanNeverFitEndsTheServer) {
  fail("fetch", StoreError("away"), false);
  start({{"follow", true}});
  await_version(3);
  fail("fetch", SchemaMismatch("unfit"), false);
  train(publisher, trainer, 1);
  await_version(4);
  EXPECT_FALSE(has_given_up);
  updater.reset();
  fail("fetch", SchemaMismatch("unfit"), false);
  start({{"follow", true}});
  await([&] { return has_given_up.load(); });
}

}  // namespace
}  // namespace weightpulse::test
