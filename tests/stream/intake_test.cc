#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class InTurn : public testing::Test {
 protected:
  Published publish(Weights tensors) {
    std::ranges::reverse(tensors);
    return publisher.publish(
        [&](Intake& intake) {
          for (const Tensor& tensor : tensors) {
            Bytes passing(tensor.data.begin(), tensor.data.end());
            intake.add({{tensor.info, passing}});
            std::ranges::fill(passing, 0xEE);
          }
        },
        0);
  }
  void expect_head(const Model& model) {
    Worker worker(store, model);
    worker.subscriber.sync();
    EXPECT_EQ(worker.model, model);
  }

  std::shared_ptr<Store> store = memory_store();
  Publisher publisher{store};
  Trainer trainer{700'000};
};

TEST_F(InTurn, TensorsGiveTheSamePatchAsAllAtOnce) {
  Publisher plain(memory_store());
  for (int step = 0; step < 3; ++step) {
    const Published expected = plain.publish(trainer.step().view(), step);
    const Published actual = publish(trainer.model().view());
    EXPECT_EQ(actual.digest, expected.digest);
    EXPECT_EQ(actual.bytes, expected.bytes);
    expect_head(trainer.model());
  }
}

TEST_F(InTurn, AMissingOrRepeatedTensorPublishesNothing) {
  const Model first = trainer.step();
  publish(first.view());
  Weights tensors = trainer.step().view();
  tensors.push_back(tensors.front());
  EXPECT_ERROR(publish(tensors), "InvalidArgument.*twice");
  tensors.resize(1);
  EXPECT_ERROR(publish(tensors), "SchemaMismatch.*did not come");
  expect_head(first);
  EXPECT_FALSE(publish(trainer.model().view()).is_anchor);
  expect_head(trainer.model());
}

TEST_F(InTurn, TensorsMayBeTiedAndUntiedWithoutAnAnchor) {
  Model model;
  model.add("a", DType::kU8, {100'000});
  model = scrambled(model, 1);
  model.tensors["b"] = model.tensors["a"];
  const Weights tied = {model.view()[0], {model.view()[1].info, model["a"]}};
  const auto watched = std::make_shared<WatchedStore>(store);
  publisher = Publisher(watched);
  EXPECT_EQ(publisher.publish(tied, 0).dense_bytes, 100'000);
  ++model["b"][5];
  EXPECT_ERROR(publish(model.view()), "Conflict.*no longer tied");
  EXPECT_EQ(publish(model.view()).changed, 1);
  expect_head(model);
  // A restarted trainer ties what the newest version has apart.
  EXPECT_EQ(Publisher(watched).publish(tied, 2).changed, 1);
  EXPECT_LT(watched->read_bytes, 50'000);
  --model["b"][5];
  expect_head(model);
}

TEST_F(InTurn, ChangesBuildOnTheLastStep) {
  Model model;
  model.add("w", DType::kU16, {900'000});
  const Digest first = publish(model.view()).digest;
  const auto change = [&](const std::vector<int64_t>& positions, const Bytes& values) {
    return publisher.publish(
        [&](Intake& intake) {
          EXPECT_EQ(intake.base(), first);
          intake.add_changes("w", positions, values);
        },
        1);
  };
  EXPECT_ERROR(change({5, 5}, {1, 2, 3, 4}), "InvalidArgument.*rising");
  EXPECT_ERROR(change({900'000}, {1, 2}), "InvalidArgument.*within");
  EXPECT_ERROR(change({5}, {1}), "InvalidArgument");
  EXPECT_EQ(change({0, 899'999}, {1, 0, 0, 2}).changed, 2);
  model["w"].front() = 1;
  model["w"].back() = 2;
  expect_head(model);
}

}  // namespace
}  // namespace weightpulse::test
