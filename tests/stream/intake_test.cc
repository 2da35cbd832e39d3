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
