#pragma once

#include <weightpulse/internal/access.h>

#include <list>
#include <numeric>

#include "support/model.h"
#include "tensor/dtype.h"
#include "tensor/placement.h"

namespace weightpulse::test {

/// One rank's shards, made of its boxes by the transfers that `plan_resharding` asks for.
class Resharded {
 public:
  /// Every rank calls this within Group::together. The rank reads only its `boxes` of `model`.
  Resharded(Group& group, const Model& model, const std::vector<Placement>& boxes) {
    std::map<std::string, Tensor> own;
    for (const Tensor& whole : model.view()) own[whole.info.name] = with_boxes(whole, boxes);
    Weights given;
    for (const auto& [name, tensor] : own) given.push_back(tensor);
    for (const Resharding& plan : Internal::plan_resharding(group, given, Cast(), {1})) {
      trade(group, plan, *own.at(plan.tensor.name).placements);
      own.erase(plan.tensor.name);
    }
    for (const auto& [name, tensor] : own) tensors.push_back(tensor);
  }

  Weights tensors;

 private:
  static Tensor with_boxes(const Tensor& whole, const std::vector<Placement>& boxes) {
    const auto placed = std::make_shared<std::vector<Placement>>();
    for (Placement box : boxes) {
      if (box.tensor != whole.info.name || product_of(box.shape) == 0) continue;
      box.strides = row_major(whole.info.shape);
      box.data = const_cast<uint8_t*>(whole.data.data()) +
                 distance(box.offset, box.strides) * element_bytes(whole.info.dtype);
      placed->push_back(box);
    }
    return {whole.info, {}, nullptr, placed};
  }

  static uint64_t distance(const Extents& index, const Extents& strides) {
    return std::inner_product(index.begin(), index.end(), strides.begin(), uint64_t{0});
  }

  /// Calls `visit` with where each row of a transfer's last axis starts, in elements.
  static void for_each_run(const Resharding::Transfer& piece, const Extents& strides,
                           const std::function<void(uint64_t)>& visit) {
    const Extents steps = row_major(piece.shape);
    for (uint64_t n = 0; n < product_of(piece.shape); n += piece.shape.back()) {
      Extents index = piece.offset;
      for (size_t axis = 0; axis < index.size(); ++axis)
        index[axis] += n / steps[axis] % piece.shape[axis];
      visit(distance(index, strides));
    }
  }

  void trade(Group& group, const Resharding& plan, const std::vector<Placement>& boxes) {
    const unsigned unit = element_bytes(plan.tensor.dtype);
    Buffer<uint8_t> sent;
    WireWriter out(sent);
    for (const Resharding::Transfer& piece : plan.sends) {
      const Placement& box = boxes.at(piece.box);
      Buffer<uint8_t> bytes;
      for_each_run(piece, box.strides, [&](uint64_t at) {
        bytes.append(ByteView(box.data + at * unit, piece.shape.back() * unit));
      });
      out.varint(piece.rank);
      out.sized(bytes);
    }
    const std::vector<Bytes> messages = group.exchange(sent);
    std::vector<WireReader> readers(messages.begin(), messages.end());

    Placement rows = {{}, Extents(plan.tensor.shape.size()), plan.tensor.shape};
    rows.offset[0] = plan.first_row;
    rows.shape[0] = plan.rows;
    rows.data = memory_.emplace_back(product_of(rows.shape) * unit).data();
    for (const Resharding::Transfer& piece : plan.receives) {
      WireReader& in = readers.at(piece.rank);
      while (in.varint() != group.rank()) in.sized();
      WireReader bytes(in.sized());
      for_each_run(piece, row_major(rows.shape), [&](uint64_t at) {
        std::ranges::copy(bytes.take(piece.shape.back() * unit), rows.data + at * unit);
      });
      bytes.expect_end();
    }
    if (plan.rows != 0)
      tensors.push_back(
          {plan.tensor, {}, nullptr, std::make_shared<std::vector<Placement>>(1, rows)});
  }

  std::list<Bytes> memory_;
};

}  // namespace weightpulse::test
