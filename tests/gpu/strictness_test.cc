#include "support/gpu.h"

namespace weightpulse::test {
namespace {

TEST(StandInDeathTest, TheHostCannotTouchItsMemory) {
  const GpuModel held(Trainer().model());
  Weights unmarked = held.view();
  for (Tensor& tensor : unmarked) tensor.device = nullptr;
  EXPECT_DEATH((void)digest(unmarked, {1}), "");
}

TEST(StandInDeathTest, OneGpuCannotTouchTheOthers) {
  const GpuModel held(Trainer().model());
  Weights mislabelled = held.view();
  const std::shared_ptr<Device> other = stand_in(1);
  for (Tensor& tensor : mislabelled) tensor.device = other;
  EXPECT_DEATH((void)digest(mislabelled, {1}), "");
}

TEST(StandIn, WorkWaitsForItsOwnStream) {
  Model model;
  model.add("w", DType::kU8, {1});
  const GpuModel held(model);
  const Digest before = digest(model.view());
  model["w"][0] = 1;
  int stream = 0;
  stand_in_enqueue(
      0, &stream, [](void* byte) { *static_cast<uint8_t*>(byte) = 1; },
      held.target()[0].data.data());
  EXPECT_EQ(digest(held.view()), before);
  dynamic_cast<CudaDevice&>(*held.target()[0].device).use_stream(&stream);
  EXPECT_EQ(digest(held.view()), digest(model.view()));
}

TEST(CudaDevice, RefusesWorkWhileSuspended) {
  Trainer trainer;
  const Model before = trainer.model();
  const GpuModel held(before);
  const Update update = prepare(diff(before.view(), trainer.step().view()), held.target());
  auto& device = dynamic_cast<CudaDevice&>(*held.target()[0].device);
  device.suspend(true);
  EXPECT_ERROR(digest(held.view()), "^Conflict.*given back");
  EXPECT_ERROR(update.commit(), "^Conflict.*given back");
  EXPECT_EQ(held.read(), before);
  device.suspend(false);
  update.commit();
  EXPECT_EQ(held.read(), trainer.model());
}

TEST(CudaDevice, NamesAGpuThatIsNotThere) {
  EXPECT_ERROR(stand_in(2), "^NotFound: there is no GPU 2; CUDA finds 2");
}

}  // namespace
}  // namespace weightpulse::test
