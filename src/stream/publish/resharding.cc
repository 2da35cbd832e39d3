// Plans how the ranks trade their boxes of a tensor for whole rows, which a publisher needs.
#include <weightpulse/internal/access.h>

#include <map>

#include "base/text.h"
#include "stream/publish/replica_check.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// A box that one rank or several hold.
struct OwnedBox {
  Placement box;
  unsigned rank;  ///< The lowest rank that holds the box, and so its sender.
  size_t number;  ///< The box's index among that rank's placements of the tensor.
  bool is_published = false;
  bool has_replicas = false;
};

/// What all ranks hold of one tensor.
struct SpreadTensor {
  TensorInfo info;
  std::map<std::pair<Extents, Extents>, OwnedBox> boxes = {};  ///< By offset and shape.
  std::vector<Placement> repeated = {};  ///< Boxes that one rank gave twice, which is an overlap.
  bool is_sharded = true;                ///< Each rank holds at most one run of elements.
};

/// Whether `box` is one contiguous run of the tensor. A run within one row does not count, since
/// quantising takes whole rows.
bool is_run(const Placement& box, const Extents& shape) {
  const auto first = std::ranges::find_if(box.shape, [](uint64_t size) { return size != 1; });
  if (shape.size() > 1 && box.shape.back() != shape.back()) return false;
  return first == box.shape.end() ||
         std::equal(box.shape.rbegin(), std::reverse_iterator(first + 1), shape.rbegin());
}

std::map<std::string, SpreadTensor> exchange_tensors(Group& group, const Weights& own) {
  const std::vector<Bytes> messages = exchange_written(group, [&](WireWriter& out) {
    for (const Tensor& tensor : own) {
      write_tensor_info(tensor.info, out);
      out.varint(tensor.placements->size());
      for (const Placement& box : *tensor.placements) {
        write_box(box, out);
        out.fixed(box.data == nullptr);
      }
    }
  });
  std::map<std::string, SpreadTensor> tensors;
  for (unsigned rank = 0; rank < messages.size(); ++rank) {
    for (WireReader in(messages[rank]); !in.rest().empty();) {
      Schema given;
      read_next_tensor(in, given);
      SpreadTensor& tensor =
          tensors.try_emplace(given[0].name, SpreadTensor{given[0]}).first->second;
      check_same_schema({tensor.info}, "an earlier rank", given, concat("rank ", rank));
      const uint64_t count = in.varint();
      for (size_t number = 0; number < count; ++number) {
        const Placement box = read_box(in);
        const auto [found, is_new] =
            tensor.boxes.try_emplace({box.offset, box.shape}, OwnedBox{box, rank, number});
        OwnedBox& owned = found->second;
        owned.is_published |= in.fixed<bool>();
        owned.has_replicas |= !is_new;
        if (!is_new && owned.rank == rank) tensor.repeated.push_back(box);
        tensor.is_sharded &= count == 1 && is_run(box, placed_shape(tensor.info));
      }
    }
  }
  return tensors;
}

/// Plans one tensor that is not sharded yet. Each owner of a box gets an equal share of the rows.
Resharding deal_rows(const SpreadTensor& tensor, unsigned own_rank) {
  std::vector<OwnedBox> moving;
  std::set<unsigned> takers;
  uint64_t top = UINT64_MAX;
  uint64_t bottom = 0;
  for (const auto& [place, owned] : tensor.boxes) {
    if (owned.is_published) continue;
    moving.push_back(owned);
    takers.insert(owned.rank);
    top = std::min(top, owned.box.offset[0]);
    bottom = std::max(bottom, owned.box.offset[0] + owned.box.shape[0]);
  }
  for (const auto& [place, owned] : tensor.boxes) {
    if (owned.is_published && owned.box.offset[0] < bottom &&
        owned.box.offset[0] + owned.box.shape[0] > top)
      throw InvalidArgument(concat("only some ranks hold whole rows of tensor ",
                                   quote(tensor.info.name), "; pass a mapping"));
  }
  std::ranges::stable_sort(moving, {}, &OwnedBox::rank);

  Resharding plan = {tensor.info, takers.size() > 1};
  uint64_t dealt = 0;
  for (const unsigned taker : takers) {
    const uint64_t start = top + (bottom - top) * dealt / takers.size();
    const uint64_t end = top + (bottom - top) * ++dealt / takers.size();
    if (taker == own_rank) std::tie(plan.first_row, plan.rows) = std::pair(start, end - start);
    for (const OwnedBox& owned : moving) {
      const Placement& box = owned.box;
      const uint64_t first = std::max(start, box.offset[0]);
      const uint64_t last = std::min(end, box.offset[0] + box.shape[0]);
      if (first >= last) continue;
      Resharding::Transfer send = {taker, owned.number, Extents(box.shape.size()), box.shape};
      Resharding::Transfer receive = {owned.rank, owned.number, box.offset, box.shape};
      send.shape[0] = receive.shape[0] = last - first;
      send.offset[0] = first - box.offset[0];
      receive.offset[0] = first - start;
      if (owned.rank == own_rank) plan.sends.push_back(send);
      if (taker == own_rank) plan.receives.push_back(receive);
    }
  }
  return plan;
}

/// Hashes this rank's replicas of a tensor's boxes, as they would be published.
void hash_replicas(const Tensor& own, const SpreadTensor& tensor, size_t number, const Cast& cast,
                   ReplicaCheck& check) {
  for (const Placement& box : *own.placements) {
    const auto found = tensor.boxes.find({box.offset, box.shape});
    if (!found->second.has_replicas || box.data == nullptr) continue;
    TensorInfo info = flat_tensor(own.info.name, own.info.dtype,
                                  product_of(box.shape) * element_bytes(own.info.dtype));
    const auto whole = std::make_shared<std::vector<Placement>>(1, box);
    whole->front().offset.assign(box.offset.size(), 0);
    whole->front().tensor_shape = box.shape;
    check.add(Share({{std::move(info), {}, own.device, whole}}, cast), number,
              std::distance(tensor.boxes.begin(), found));
  }
}

}  // namespace

std::vector<Resharding> Internal::plan_resharding(Group& group, const Weights& tensors,
                                                  const std::optional<Cast>& compare_as,
                                                  const Execution& execution) {
  std::map<std::string, const Tensor*> own;
  for (const Tensor& tensor : tensors) own[tensor.info.name] = &tensor;
  std::vector<Resharding> plans;
  Schema planned;
  ReplicaCheck check(execution);
  for (const auto& [name, tensor] : exchange_tensors(group, tensors)) {
    std::vector<Placement> boxes = tensor.repeated;
    for (const auto& [place, owned] : tensor.boxes) boxes.push_back(owned.box);
    check_cover(tensor.info, boxes, "shards");
    if (tensor.is_sharded) continue;
    if (compare_as && own.contains(name))
      hash_replicas(*own[name], tensor, planned.size(), *compare_as, check);
    plans.push_back(deal_rows(tensor, group.rank()));
    planned.push_back(tensor.info);
  }
  if (compare_as && !plans.empty()) check.finish(group, planned);
  return plans;
}

}  // namespace weightpulse
