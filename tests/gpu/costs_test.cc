// What a step costs the trainer and the worker, counted on the stand-in.
#include "support/cluster.h"
#include "support/gpu.h"

namespace weightpulse::test {
namespace {

constexpr int64_t kCellOverhead = 2000;

Model noisy_model(size_t tensors, uint64_t elements) {
  Model model;
  for (size_t t = 0; t < tensors; ++t) model.add(std::to_string(t), DType::kBF16, {elements});
  return scrambled(model, 1);
}

/// What this thread asks of the GPU during `work`.
StandInCalls calls_of(const std::function<void()>& work) {
  *stand_in_calls() = {};
  work();
  return *stand_in_calls();
}

class GpuCosts : public testing::TestWithParam<Codec> {
 protected:
  GpuCosts() { warm_up(); }

  /// Patches that each change 1% of `model`, and how many changes they have together.
  std::pair<std::vector<Patch>, int64_t> steps_from(Model& model, int count) {
    std::pair<std::vector<Patch>, int64_t> steps;
    for (int step = 0; step < count; ++step) {
      const Model before = model;
      steps.second += nudge(model, 100, random_);
      steps.first.push_back(diff(before.view(), model.view(), {GetParam()}));
    }
    return steps;
  }

  Random random_{1};
  StandInCounters& counters_ = *stand_in_counters();
};

INSTANTIATE_TEST_SUITE_P(Codecs, GpuCosts, testing::Values(Codec::kRelative, Codec::kAbsolute));

TEST_P(GpuCosts, AWorkerThatIsBehindMovesOnlyChangesAndNothingInThePause) {
  constexpr int64_t kCells = 4;
  for (int behind = 1; behind <= 8; ++behind) {
    SCOPED_TRACE(behind);
    Model model = noisy_model(1, kCells << 20);
    const GpuModel served(model);
    const auto [patches, changes] = steps_from(model, behind);
    std::optional<Update> update;
    EXPECT_LE(traffic_of([&, &chain = patches] { update = prepare(chain, served.target()); }),
              6 * changes + kCells * kCellOverhead);
    EXPECT_EQ(traffic_of([&] { update->commit(); }), 0);
    EXPECT_EQ(served.read(), model);
  }
}

TEST_P(GpuCosts, ChangesBeyondTheBudgetStayWithin12BytesAndFixedScratchMemory) {
  constexpr int64_t kCells = 128;
  constexpr int64_t kBudget = (kCells << 21) / 16 + (16 << 20);
  Model model = noisy_model(1, kCells << 20);
  const GpuModel served(model);
  const auto [patches, changes] = steps_from(model, 8);
  const int64_t idle = counters_.peak = counters_.held;
  std::optional<Update> update;
  const int64_t fetching =
      traffic_of([&, &chain = patches] { update = prepare(chain, served.target(), {2}); });
  EXPECT_LE(counters_.peak - idle, kBudget + (128 << 20));
  int64_t pausing = 0;
  EXPECT_EQ(calls_of([&] { pausing = traffic_of([&] { update->commit(); }); }).waits, 1);
  EXPECT_GT(pausing, 0);
  EXPECT_LE(fetching + pausing, 12 * changes + kCells * kCellOverhead);
  EXPECT_EQ(served.read(), model);
}

TEST_P(GpuCosts, AJoinSendsTheModelOnceAndARepairOnlyWhatDiffers) {
  Model model = noisy_model(3, 8 << 20);
  const auto size = int64_t{48} << 20;
  const auto store = memory_store();
  Publisher publisher(store, {.codec = GetParam()});
  for (int step = 0; step < 3; ++step) {
    nudge(model, 100, random_);
    publisher.publish(model.view(), step);
  }
  const GpuModel served(scrambled(model, 2));
  Subscriber subscriber(store, served.target(), {.stream = {.execution = {2}}});
  const int64_t moved = traffic_of([&] {
    const StreamUpdate update = subscriber.fetch().value();
    const int64_t allocations = counters_.allocations;
    update.commit();
    EXPECT_EQ(counters_.allocations, allocations);
  });
  EXPECT_LE(moved, size * 101 / 100);
  EXPECT_EQ(served.read(), model);

  Model damaged = model;
  ++damaged["1"][12'345];
  served.load(damaged);
  std::optional<StreamUpdate> repair;
  EXPECT_LE(traffic_of([&] { repair = subscriber.fetch_current(); }),
            (2 << 20) + 24 * kCellOverhead);
  EXPECT_EQ(traffic_of([&] { repair->commit(); }), 0);
  EXPECT_EQ(served.read(), model);
}

/// The caller has one thread, so all that it waits for and reads is counted.
TEST_P(GpuCosts, TheCallerWaitsTwiceAtMostAndTheChangesLeaveAfterwards) {
  for (const auto& [tensors, elements] : {std::pair{1, 1000}, {1000, 2000}, {2, 36 << 20}}) {
    for (const bool is_on_gpu : {false, true}) {
      SCOPED_TRACE(testing::Message() << tensors << " of " << elements << ", " << is_on_gpu);
      Model model = noisy_model(tensors, elements);
      const int64_t cells = tensors * static_cast<int64_t>(divide_up(elements, 1 << 20));
      const GpuModel trained(as_one_block(model));
      const GpuModel served(as_one_block(model));
      const Weights weights = read_only(split_up(trained, model));
      const auto store = memory_store();
      Publisher publisher(store, {.codec = GetParam(),
                                  .background = true,
                                  .stream = {.execution = {1}},
                                  .diff_on_device = is_on_gpu});
      Subscriber subscriber(store, split_up(served, model));
      EXPECT_LE(calls_of([&] { publisher.publish(weights, 0); }).waits, 4);
      publisher.flush();
      subscriber.sync();
      // The second step outgrows the room that its lists are given.
      for (const size_t period : {100, 6}) {
        if (period != 100 && elements > 1 << 20) continue;
        nudge(model, period, random_);
        trained.load(as_one_block(model));
        const StandInCalls publishing = calls_of([&] { publisher.publish(weights, 1); });
        EXPECT_EQ(publishing.waits, period == 100 || elements == 1000 ? 1 : 2);
        EXPECT_LE(publishing.to_host, 100 * cells * publishing.waits);
        EXPECT_LE(publishing.launches, 3);
        publisher.flush();
        const StreamUpdate update = subscriber.fetch().value();
        const StandInCalls committing = calls_of([&] { update.commit(); });
        EXPECT_EQ(committing.waits, 1);
        EXPECT_LE(committing.launches, 2);
        EXPECT_EQ(served.read(), as_one_block(model));
      }
    }
  }
}

TEST_P(GpuCosts, AFetchWaitsForNoStepThatTheEngineQueuesMeanwhile) {
  /// Always has one more step queued on its stream.
  struct Engine {
    static void step(void* given) {
      Engine& self = *static_cast<Engine*>(given);
      ++self.steps;
      if (self.is_serving) stand_in_enqueue(0, given, step, given);
    }
    int steps = 0;
    bool is_serving = true;
  } engine;
  Model model = noisy_model(2, 8 << 20);
  const GpuModel served(model);
  const std::vector<Patch> patches = steps_from(model, 3).first;
  dynamic_cast<CudaDevice&>(*served.target().front().device).use_stream(&engine);
  stand_in_enqueue(0, &engine, Engine::step, &engine);
  const Update update = prepare(patches, served.target());
  EXPECT_EQ(engine.steps, 1);
  update.commit();
  EXPECT_EQ(engine.steps, 2);
  EXPECT_EQ(served.read(), model);
  engine.is_serving = false;
  stand_in_synchronize(0, &engine);
}

}  // namespace
}  // namespace weightpulse::test
