#include "support/gpu.h"
#include "support/placed_run.h"

namespace weightpulse::test {
namespace {

/// A rank whose boxes lie on a GPU. Those of `host` follow after each write.
class GpuRank final : public PlacedModel {
 public:
  GpuRank(std::shared_ptr<BoxedModel> host, int gpu) : host_(std::move(host)), gpu_(gpu) {
    for (const BoxedModel::Box& box : host_->boxes)
      memory_.emplace_back(stand_in_allocate(gpu_, box.bytes.size()), stand_in_free);
    upload();
  }

  Placements place(const std::vector<TensorInfo>& tensors,
                   const std::vector<TensorInfo>& started_from) override {
    Placements found = host_->place(tensors, started_from);
    for (size_t i = 0; i < found.boxes.size(); ++i) {
      found.boxes[i].data = memory_[i].get();
      found.boxes[i].device = device_;
    }
    return found;
  }
  bool has_moved() override { return false; }
  void refresh() override { download(); }
  void load(const std::vector<std::string>& names, const Read& read, bool is_complete) override {
    download();
    host_->load(names, read, is_complete);
    upload();
  }

  void upload() const {
    run_on(gpu_, [&] {
      for (size_t i = 0; i < memory_.size(); ++i)
        std::ranges::copy(host_->boxes[i].bytes, memory_[i].get());
    });
  }
  void download() const {
    run_on(gpu_, [&] {
      for (size_t i = 0; i < memory_.size(); ++i)
        std::copy_n(memory_[i].get(), host_->boxes[i].bytes.size(), host_->boxes[i].bytes.data());
    });
  }

 private:
  std::shared_ptr<BoxedModel> host_;
  int gpu_;
  std::shared_ptr<Device> device_ = stand_in(gpu_);
  std::vector<std::shared_ptr<uint8_t>> memory_;
};

std::vector<std::shared_ptr<GpuRank>> move_to_gpus(PlacedRun& run) {
  std::vector<std::shared_ptr<GpuRank>> far;
  far.reserve(run.ranks.size());
  for (const auto& rank : run.ranks)
    far.push_back(std::make_shared<GpuRank>(rank, static_cast<int>(far.size() % 2)));
  run.wrap = [far](unsigned rank) { return far[rank]; };
  return far;
}

TEST(GpuPlacements, AnyBoxesOfEveryWidthByEitherCodec) {
  for (unsigned seed = 0; seed < 18; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const Codec codec = seed % 2 == 0 ? Codec::kAbsolute : Codec::kRelative;
    PlacedRun run(1 + seed % 3, codec);
    if (codec == Codec::kRelative && run.ranks.size() > 1)
      run.options.host_copy = run.folder / "copy";
    run.model.add("scalar", DType::kF32, {});
    run.model.add("empty", DType::kF16, {0, 4});
    for (const DType dtype : {DType::kF4, DType::kU8, DType::kBF16, DType::kF32, DType::kI64})
      run.model.add(std::string(to_string(dtype)), dtype, {5, 1 + random() % 30, 14});
    // Cells end inside its rows.
    if (seed < 6) run.model.add("large", DType::kI64, {3, 141, 1001});
    run.model = scrambled(run.model, seed);
    for (const auto& [name, tensor] : run.model.tensors) place_at_random(run, name, random);
    place_at_random(run, "BF16", random);
    move_to_gpus(run);
    run.publish();
    EXPECT_EQ(run.follow(), "in place, anchor");
    for (const size_t period : {2000, 100, 3}) {
      run.step(period);
      EXPECT_THAT(run.follow(), testing::StartsWith("in place"));
    }
    EXPECT_EQ(run.proof.proved.size(), run.model.tensors.size());
  }
}

TEST(GpuPlacements, SlicesMoveOnlyTheirChangesAndDamageIsRepaired) {
  for (const auto& [size, codec] :
       std::map<unsigned, Codec>{{1, Codec::kRelative}, {2, Codec::kAbsolute}}) {
    PlacedRun run(size, codec);
    run.model.add("o", DType::kBF16, {1024, 2048});
    run.model = scrambled(run.model, 1);
    for (uint64_t rank = 0; rank < size; ++rank)
      run.ranks[rank]->add(run.info("o"), {0, rank * 2048 / size}, {1024, 2048 / size}, {0, 1}, 8);
    const auto far = move_to_gpus(run);
    run.publish();
    run.follow();
    run.step();
    // The update is followed by a proof, and the tasks of both are counted.
    EXPECT_LT(traffic_of([&] { EXPECT_EQ(run.follow(), "in place"); }),
              6 * (run.model["o"].size() / 200) + 16'000);

    run.ranks.back()->boxes[0].bytes[70'000] ^= 4;
    far.back()->upload();
    run.step();
    EXPECT_EQ(run.follow(), "in place, anchor, repaired");
  }
}

TEST(GpuPlacements, AJoinAndASurveyNeverReadTheModelToTheHost) {
  for (const bool has_checkpoint : {false, true}) {
    PlacedRun run(2, Codec::kAbsolute);
    run.model.add("o", DType::kBF16, {4096, 6144});
    run.model = scrambled(run.model, 1);
    for (uint64_t rank = 0; rank < 2; ++rank) {
      run.ranks[rank]->add(run.info("o"), {0, rank * 3072}, {4096, 3072}, {0, 1});
      run.ranks[rank]->lists.needs_proof = has_checkpoint;
    }
    if (has_checkpoint) run.start_engine();
    move_to_gpus(run);
    run.publish();
    const auto size = static_cast<int64_t>(run.model["o"].size());
    EXPECT_LT(traffic_of([&] { run.follow(); }), has_checkpoint ? size / 100 : size * 101 / 100);
  }
}

TEST(GpuPlacements, AFailedAllocationOnOneRankFailsAllAndWritesNothing) {
  warm_up(0);
  warm_up(1);
  PlacedRun run(2, Codec::kAbsolute);
  run.add_layer();
  const auto far = move_to_gpus(run);
  run.publish();
  run.follow();
  Model before;
  std::vector<std::string> errors;
  const int failures = fail_each_allocation(
      [&] {
        before = run.model;
        run.step();
      },
      [&] { errors = run.update(); },
      [&](bool has_failed) {
        EXPECT_THAT(errors, testing::Each(testing::ContainsRegex(
                                has_failed ? "^IoError.*out of memory" : "^no error")));
        for (const auto& rank : far) rank->download();
        for (const auto& rank : run.ranks)
          EXPECT_TRUE(rank->holds(has_failed ? before : run.model));
        run.follow();
      });
  // Each rank has its scratch memory, its changes and the tasks that write them.
  EXPECT_GE(failures, 6);
}

}  // namespace
}  // namespace weightpulse::test
