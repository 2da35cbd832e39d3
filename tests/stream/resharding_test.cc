#include "support/cluster.h"
#include "support/resharded.h"

namespace weightpulse::test {
namespace {

using BoxesByRank = std::vector<std::vector<Placement>>;

/// Cuts a box again and again, and gives each piece to a random rank, or sometimes to two.
void deal_at_random(const Placement& box, int cuts, Random& random, BoxesByRank& ranks) {
  const size_t axis = random() % box.shape.size();
  if (cuts == 0 || box.shape[axis] == 1) {
    const size_t rank = random() % ranks.size();
    ranks[rank].push_back(box);
    if (rank != 0 && random() % 4 == 0) ranks[random() % rank].push_back(box);
    return;
  }
  Placement first = box;
  Placement second = box;
  first.shape[axis] = 1 + random() % (box.shape[axis] - 1);
  second.offset[axis] += first.shape[axis];
  second.shape[axis] -= first.shape[axis];
  for (const Placement& half : {first, second}) deal_at_random(half, cuts - 1, random, ranks);
}

std::vector<std::string> publish_boxes(Cluster& cluster, const BoxesByRank& boxes,
                                       const std::function<const Model&(unsigned)>& model_of) {
  return cluster.on_each([&](unsigned rank) {
    Group group(cluster.ranks_of(rank));
    std::optional<Resharded> own;
    group.together([&] { own.emplace(group, model_of(rank), boxes[rank]); });
    if (own) cluster.publisher(rank).publish(own->tensors, 0);
  });
}

TEST(ReshardedBoxes, OfAnyLayoutGiveTheDigestOfTheWholeWeights) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    Model model;
    BoxesByRank boxes(1 + random() % 4);
    for (const char* name : {"a", "b", "c"}) {
      Extents shape(1 + random() % 3);
      for (uint64_t& size : shape) size = 1 + random() % 7;
      model.add(name, std::array{DType::kU8, DType::kBF16, DType::kI64}[random() % 3], shape);
      deal_at_random({name, Extents(shape.size()), shape}, static_cast<int>(random() % 4), random,
                     boxes);
    }
    model = scrambled(model, seed);
    const auto store = memory_store();
    Cluster cluster(boxes.size(), store);
    ASSERT_THAT(publish_boxes(cluster, boxes, [&](unsigned) -> const Model& { return model; }),
                kAllFine);
    EXPECT_EQ(verify(store).versions.back().digest, digest(model.view()));
  }
}

TEST(ReshardedBoxes, ThatLeaveAGapOrOverlapOrDifferAreRefusedOnEveryRank) {
  Model model;
  model.add("w", DType::kBF16, {4, 6});
  Model other = model;
  ++other["w"].back();
  Cluster cluster(2, memory_store());
  const auto columns = [](uint64_t first, uint64_t count) -> Placement {
    return {"w", {0, first}, {4, count}};
  };
  const auto expect_refused = [&](const BoxesByRank& boxes, const char* pattern) {
    EXPECT_THAT(
        publish_boxes(cluster, boxes,
                      [&](unsigned rank) -> const Model& { return rank == 0 ? model : other; }),
        testing::Each(testing::ContainsRegex(pattern)));
  };
  expect_refused({{columns(0, 3)}, {columns(4, 2)}}, "leave a gap: none holds 4 of");
  expect_refused({{columns(0, 4)}, {columns(3, 3)}}, R"(overlap at \[0, 3\])");
  expect_refused({{columns(0, 3), columns(0, 3)}, {columns(3, 3)}}, R"(overlap at \[0, 0\])");
  expect_refused({{columns(0, 3), columns(3, 3)}, {columns(3, 3)}},
                 "differs between ranks 0 and 1");
}

}  // namespace
}  // namespace weightpulse::test
