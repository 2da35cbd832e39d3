#include <set>

#include "support/model.h"

namespace weightpulse::test {
namespace {

TEST(Digest, IgnoresOrderTiesAndThreads) {
  Model model;
  model.add("a", DType::kBF16, {3'000'000});
  model = scrambled(model, 1);
  model.tensors["b"] = model.tensors["a"];
  const Digest expected = digest(model.view(), {.threads = 1});
  Weights tied = model.view();
  tied[1].data = tied[0].data;
  std::swap(tied[0], tied[1]);
  EXPECT_EQ(digest(tied, {.threads = 3}), expected);
}

TEST(Digest, SeesNamesDtypesShapesAndSwappedBlocks) {
  Model model;
  model.add("a", DType::kBF16, {2, 1 << 20});
  model = scrambled(model, 1);
  std::set<std::string> digests = {digest(model.view()).hex()};
  for (const TensorInfo& info :
       {TensorInfo{"b", DType::kBF16, {2, 1 << 20}}, TensorInfo{"a", DType::kF16, {2, 1 << 20}},
        TensorInfo{"a", DType::kBF16, {1 << 20, 2}}}) {
    digests.insert(digest(Weights{{info, model["a"]}}).hex());
  }
  std::rotate(model["a"].begin(), model["a"].begin() + (2 << 20), model["a"].end());
  digests.insert(digest(model.view()).hex());
  EXPECT_EQ(digests.size(), 5);
}

TEST(Weights, AreCheckedAtTheBoundary) {
  const Bytes bytes(8);
  const auto digest_of = [&](const TensorInfo& info) { return digest(Weights{{info, bytes}}); };
  EXPECT_ERROR(digest_of({"a", DType::kF32, {3}}), "InvalidArgument.*needs 12 bytes, but has 8");
  EXPECT_ERROR(digest_of({"a", DType::kU8, {1ULL << 40, 1ULL << 40}}),
               "InvalidArgument.*overflows");
  EXPECT_ERROR(digest_of({"a", DType::kF4, {15}}), "InvalidArgument.*whole bytes");
  EXPECT_ERROR(digest_of({"\xFF", DType::kU8, {8}}), "InvalidArgument.*UTF-8");
  EXPECT_ERROR(digest_of({"__metadata__", DType::kU8, {8}}), "InvalidArgument.*reserved");
  EXPECT_ERROR(digest(Weights(2, {{"a", DType::kU8, {8}}, bytes})), "InvalidArgument.*twice");
  EXPECT_ERROR(parse_dtype("float128"), "InvalidArgument.*float128");
}

}  // namespace
}  // namespace weightpulse::test
