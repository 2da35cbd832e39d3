#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class Streaming : public testing::Test {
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

TEST_F(Streaming, TensorsGiveTheSamePatchAsAllAtOnce) {
  Publisher plain(memory_store());
  for (int step = 0; step < 3; ++step) {
    const Published expected = plain.publish(trainer.step().view(), step);
    const Published actual = publish(trainer.model().view());
    EXPECT_EQ(actual.digest, expected.digest);
    EXPECT_EQ(actual.bytes, expected.bytes);
    expect_head(trainer.model());
  }
}

TEST_F(Streaming, AMissingOrRepeatedTensorPublishesNothing) {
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

TEST_F(Streaming, TensorsMayBeTiedAndUntiedWithoutAnAnchor) {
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

}  // namespace
}  // namespace weightpulse::test
