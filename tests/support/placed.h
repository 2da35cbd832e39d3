#pragma once

#include <deque>
#include <set>

#include "base/text.h"
#include "support/model.h"
#include "tensor/dtype.h"
#include "tensor/strided_slice.h"

namespace weightpulse::test {

/// Its addresses are no host's, so whatever touches one directly crashes.
class FarMemory final : public Device {
 public:
  static uint8_t* flip(uint8_t* address) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return reinterpret_cast<uint8_t*>(reinterpret_cast<uintptr_t>(address) ^ uintptr_t{1} << 62);
  }

  void read(const StridedRows& from, MutableByteView out) override {
    for (size_t i = 0; i < from.rows * from.columns; ++i)
      std::copy_n(element(from, i), from.width, &out[i * from.width]);
  }
  void write(const StridedRows& to, ByteView bytes) override {
    for (size_t i = 0; i < to.rows * to.columns; ++i)
      std::copy_n(&bytes[i * to.width], to.width, element(to, i));
  }
  void scatter(uint8_t* data, unsigned width, std::span<const int64_t> positions,
               ByteView values) override {
    EXPECT_LE(positions.size_bytes() + values.size(), 16 << 20);
    for (size_t i = 0; i < positions.size(); ++i)
      std::copy_n(&values[i * width], width, flip(data) + positions[i] * width);
  }

 private:
  static uint8_t* element(const StridedRows& rows, size_t i) {
    return flip(rows.data) +
           (i / rows.columns * rows.row_stride + i % rows.columns * rows.column_stride) *
               rows.width;
  }
};

/// One rank of an engine, whose loader copies element by element.
class BoxedModel final : public PlacedModel {
 public:
  struct Box {
    Placement placement;
    unsigned width;
    Bytes bytes;
  };

  /// Holds a box with its axes in this `order`, outermost first, and `gap` after each row.
  void add(const TensorInfo& tensor, const Extents& offset, const Extents& shape,
           const std::vector<size_t>& order, uint64_t gap = 0) {
    Extents strides(shape.size());
    uint64_t size = 1;
    for (size_t i = order.size(); i-- > 0;) {
      strides[order[i]] = size;
      size = size * shape[order[i]] + gap;
    }
    const unsigned width = element_bytes(tensor.dtype);
    boxes.push_back(
        {{tensor.name, offset, shape, nullptr, strides}, width, Bytes(size * width, 0xEE)});
  }

  Placements place(const std::vector<TensorInfo>& /*tensors*/,
                   const std::vector<TensorInfo>& /*started_from*/) override {
    Placements found = lists;
    for (Box& box : boxes) {
      if (std::ranges::count(lists.transformed, box.placement.tensor) != 0) continue;
      if (!unplaced.contains(box.placement.tensor)) found.boxes.push_back(at(box, box.placement));
    }
    is_moved = false;
    return found;
  }
  bool has_moved() override { return is_moved; }
  void refresh() override { after_write(); }

  Shadow build(size_t layer, const Read& read) override {
    ++builds;
    const auto built = std::make_shared<std::deque<Box>>(boxes);
    Shadow shadow = {.owner = built};
    for (const std::string& name : lists.layers.at(layer)) {
      TensorChanges tensor = read(name);
      convert(tensor);
      copy_in(tensor.info, tensor.values, *built);
      for (size_t i = 0; i < boxes.size(); ++i) {
        if (boxes[i].placement.tensor != name) continue;
        const Extents shape = {boxes[i].bytes.size()};
        shadow.built.push_back({{concat("box ", i), DType::kU8, shape}, (*built)[i].bytes});
        shadow.live.push_back(at(boxes[i], {concat("box ", i), {0}, shape}));
      }
    }
    return shadow;
  }

  void load(const std::vector<std::string>& names, const Read& read, bool is_complete) override {
    complete_loads += is_complete ? 1 : 0;
    for (const std::string& name : names) {
      TensorChanges tensor = read(name);
      if (convert(tensor)) copy_in(tensor.info, tensor.values, boxes);
    }
    if (is_complete) after_write();
  }

  void start_from(const Model& model) { boxes = loaded_from(model); }
  /// Whether it has the bytes that loading `model` gives, gaps and all.
  bool holds(const Model& model) const {
    return std::ranges::equal(boxes, loaded_from(model), {}, &Box::bytes, &Box::bytes);
  }

  std::deque<Box> boxes;
  Placements lists;
  std::shared_ptr<Device> device;
  /// What the loader does to a tensor. False skips it.
  std::function<bool(TensorChanges&)> convert = [](TensorChanges&) { return true; };
  std::function<void()> after_write = [] {};
  bool is_moved = false;
  int complete_loads = 0;
  int builds = 0;
  std::set<std::string> unplaced;

 private:
  Placement at(Box& box, Placement placement) const {
    placement.data = device ? FarMemory::flip(box.bytes.data()) : box.bytes.data();
    placement.device = device;
    return placement;
  }

  std::deque<Box> loaded_from(const Model& model) const {
    std::deque<Box> loaded = boxes;
    for (const Tensor& given : model.view()) {
      TensorChanges tensor = {given.info, true, {}, Bytes(given.data.begin(), given.data.end())};
      convert(tensor);
      copy_in(tensor.info, tensor.values, loaded);
    }
    return loaded;
  }

  static void copy_in(const TensorInfo& tensor, const Bytes& bytes, std::deque<Box>& into) {
    const Extents strides = row_major(placed_shape(tensor));
    for (Box& box : into) {
      const Placement& at = box.placement;
      const auto copy = [&](auto& self, size_t axis, uint64_t from, uint64_t to) -> void {
        if (axis == strides.size()) {
          std::memcpy(&box.bytes[to * box.width], &bytes[from * box.width], box.width);
          return;
        }
        for (uint64_t i = 0; i < at.shape[axis]; ++i)
          self(self, axis + 1, from + (at.offset[axis] + i) * strides[axis],
               to + i * at.strides[axis]);
      };
      if (at.tensor == tensor.name) copy(copy, 0, 0, 0);
    }
  }
};

}  // namespace weightpulse::test
