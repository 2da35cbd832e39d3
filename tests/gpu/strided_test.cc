// Tensors that are strided views of the checkpoint's, on the host and on a GPU.
#include <numeric>

#include "support/gpu.h"
#include "tensor/dtype.h"
#include "tensor/strided_slice.h"

namespace weightpulse::test {
namespace {

/// A tensor of three axes, cut in two along one. Each part keeps its axes in an order of its own.
class Shuffled {
 public:
  Shuffled(const TensorInfo& info, Random& random) : info_(info) {
    const size_t axis = random() % 3;
    const uint64_t cut = 1 + random() % (info.shape[axis] - 1);
    uint64_t used = 0;
    for (const auto& [start, end] : {std::pair(uint64_t{0}, cut), {cut, info.shape[axis]}}) {
      Placement box = {info.name, Extents(3), info.shape, nullptr, Extents(3)};
      box.offset[axis] = start;
      box.shape[axis] = end - start;
      std::array order = {0, 1, 2};
      std::ranges::shuffle(order, random);
      uint64_t stride = 1;
      for (const int i : order) box.strides[i] = std::exchange(stride, stride * box.shape[i]);
      starts_.push_back(std::exchange(used, used + stride));
      boxes_.push_back(std::move(box));
    }
  }

  /// The memory that holds the tensor of `model`.
  Model laid_out(Model model) const {
    const Bytes flat = model[info_.name];
    const unsigned unit = element_bytes(info_.dtype);
    for (size_t b = 0; b < boxes_.size(); ++b) {
      const Placement& box = boxes_[b];
      for (uint64_t n = 0; n < box.shape[0] * box.shape[1] * box.shape[2]; ++n) {
        const Extents index = {n / box.shape[2] / box.shape[1], n / box.shape[2] % box.shape[1],
                               n % box.shape[2]};
        const auto place = [&](const Extents& strides, uint64_t first) {
          return unit * std::inner_product(index.begin(), index.end(), strides.begin(), first);
        };
        const Extents in_tensor = row_major(info_.shape);
        const uint64_t first = std::inner_product(box.offset.begin(), box.offset.end(),
                                                  in_tensor.begin(), uint64_t{0});
        std::copy_n(&flat[place(in_tensor, first)], unit,
                    &model[info_.name][place(box.strides, starts_[b])]);
      }
    }
    return model;
  }

  MutableWeights seen_in(const MutableTensor& memory) const {
    auto boxes = std::make_shared<std::vector<Placement>>(boxes_);
    for (size_t b = 0; b < boxes_.size(); ++b)
      (*boxes)[b].data = memory.data.data() + starts_[b] * element_bytes(info_.dtype);
    return {{info_, {}, memory.device, boxes}};
  }

 private:
  TensorInfo info_;
  std::vector<Placement> boxes_;
  std::vector<uint64_t> starts_;
};

TEST(StridedTensors, ArePatchedAndProvedWhereTheyLie) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const DiffOptions options = {seed % 2 == 0 ? Codec::kRelative : Codec::kAbsolute};
    const DType dtype =
        std::array{DType::kBF16, DType::kF8E4M3, DType::kF32, DType::kI64}[seed / 2 % 4];
    // In the first few, cells end inside rows.
    const TensorInfo info = {"w", dtype, {3, seed < 6 ? 401U : 9U, seed < 6 ? 1001U : 38U}};
    Model model;
    model.add("w", dtype, info.shape);
    const Shuffled layout(info, random);
    Model near = layout.laid_out(scrambled(model, 1));
    const GpuModel far(near);
    const MutableWeights on_host = layout.seen_in(near.target().front());
    const MutableWeights on_gpu = layout.seen_in(far.target().front());

    model = scrambled(model, 2);
    std::vector<Patch> patches = {anchor(model.view())};
    for (const size_t period : {300, 1, 100, 0}) {
      const auto [expected, changes] = std::pair(digest(model.view()), patches.back().changed());
      prepare(patches, on_host).commit();
      const int64_t moved = traffic_of([&] {
        prepare(patches, on_gpu).commit();
        EXPECT_EQ(digest(read_only(on_gpu)), expected);
      });
      if (changes < info.elements() / 10) {
        EXPECT_LE(moved, 12 * changes + 30'000);
      }
      EXPECT_EQ(digest(read_only(on_host)), expected);
      EXPECT_EQ(near, layout.laid_out(model));
      EXPECT_EQ(far.read(), near);
      if (period == 0) break;
      const Model before = model;
      nudge(model, period, random);
      patches = {diff(before.view(), model.view(), options)};
      const GpuModel next(layout.laid_out(model));
      const Weights strided = read_only(layout.seen_in(next.target().front()));
      EXPECT_TRUE(diff(GpuModel(before).view(), strided, options).blob().read_all() ==
                  patches.front().blob().read_all());
    }

    const Model before = model;
    nudge(model, 100, random);
    near["w"][random() % near["w"].size()] ^= 1;
    far.load(near);
    for (const MutableWeights& damaged : {on_host, on_gpu})
      EXPECT_ERROR(prepare(diff(before.view(), model.view(), options), damaged), "^BaseMismatch");
  }
}

TEST(StridedTensors, BoxesThatMissOrRepeatAnElementOrShareMemoryAreRefused) {
  Model model;
  model.add("w", DType::kU8, {4, 4});
  const Patch patch = anchor(model.view());
  uint8_t* data = model["w"].data();
  const auto apply_to = [&](std::vector<Placement> boxes) {
    const auto shared = std::make_shared<std::vector<Placement>>(std::move(boxes));
    weightpulse::apply(patch, {{model.view().front().info, {}, nullptr, shared}});
  };
  const Placement left = {"w", {0, 0}, {4, 2}, data};
  const auto right = [&](uint64_t first, size_t at) -> Placement {
    return {"w", {0, first}, {4, 2}, data + at};
  };
  EXPECT_ERROR(apply_to({left, right(2, 8)}), "^no error");
  EXPECT_ERROR(apply_to({}), "^InvalidArgument.*none holds 16 of its elements");
  EXPECT_ERROR(apply_to({left}), "^InvalidArgument.*none holds 8 of its elements");
  EXPECT_ERROR(apply_to({left, right(1, 8)}), R"(^InvalidArgument.*overlap at \[0, 1\])");
  EXPECT_ERROR(apply_to({left, right(3, 8)}), "^SchemaMismatch.*reaches beyond");
  const auto reshaped = [&](uint64_t half, const Extents& shape) -> Placement {
    return {"w", {0, half, 0}, {4, 1, 2}, data + 8 * half, {}, nullptr, shape};
  };
  EXPECT_ERROR(apply_to({reshaped(0, {4, 2, 2}), reshaped(1, {4, 2, 2})}), "^no error");
  EXPECT_ERROR(apply_to({left, reshaped(1, {4, 2, 2})}),
               "^InvalidArgument.*differ in tensor_shape");
  EXPECT_ERROR(apply_to({reshaped(0, {4, 3, 2})}), "^SchemaMismatch.*reaches beyond");
  EXPECT_ERROR(apply_to({left, right(2, 7)}), "^InvalidArgument.*overlap in memory");
}

}  // namespace
}  // namespace weightpulse::test
