#include "tensor/share.h"

#include "base/text.h"
#include "base/wire.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// Empty unless the tensor has placements that are contiguous both in the tensor and in memory.
std::optional<Shard> as_shard(const Tensor& tensor) {
  if (!tensor.placements || tensor.placements->size() > 1) return std::nullopt;
  if (tensor.placements->empty()) return Shard{tensor.info, 0, {}};
  check_placement(tensor.placements->front(), tensor.info);
  const std::vector<StridedSlice> slices =
      slices_of(tensor.placements->front(), tensor.info, nullptr);
  if (slices.size() != 1 || !slices[0].is_dense_in_tensor() || !slices[0].memory.is_dense())
    return std::nullopt;
  const StridedRows& memory = slices[0].memory;
  return Shard{tensor.info, slices[0].first * memory.width, {memory.data, slices[0].bytes()}};
}

}  // namespace

Share::Share(const Source& source)
    : Share(source, source.schema(), std::vector<uint64_t>(source.schema().size())) {}

Share::Share(const Source& source, Schema wholes, std::vector<uint64_t> offsets,
             std::vector<Gpu*> gpus)
    : source_(&source),
      wholes_(std::move(wholes)),
      offsets_(std::move(offsets)),
      gpus_(std::move(gpus)) {}

Share::Share(std::unique_ptr<Source> source, Schema wholes, std::vector<uint64_t> offsets)
    : Share(*source, std::move(wholes), std::move(offsets)) {
  owned_ = std::move(source);
}

Share::Share(const Weights& weights, const Cast& cast) {
  if (std::ranges::none_of(weights,
                           [](const Tensor& each) { return each.placements != nullptr; })) {
    borrow(weights, cast);
    return;
  }
  Weights views;
  Schema infos;
  std::vector<uint64_t> offsets;
  for (const Tensor& tensor : weights) {
    const std::optional<Shard> shard = as_shard(tensor);
    views.push_back(
        shard ? Tensor{flat_tensor(tensor.info.name, tensor.info.dtype, shard->data.size()),
                       shard->data, tensor.device}
              : tensor);
    infos.push_back(tensor.info);
    offsets.push_back(shard ? shard->offset : 0);
  }
  Cast with_scales = cast;
  std::ranges::move(cast.scales_by_context(infos), std::back_inserter(with_scales.keep));
  borrow(views, with_scales);
  for (size_t given = 0; given < infos.size(); ++given) {
    const size_t i = *find_tensor(wholes_, infos[given].name);
    wholes_[i] = cast_schema({infos[given]}, with_scales).front();
    offsets_[i] = wholes_[i].dtype == infos[given].dtype ? offsets[given] : offsets[given] / 2;
  }
}

void Share::borrow(const Weights& views, const Cast& cast) {
  given_ = std::make_unique<MemorySource>(views);
  owned_ = std::make_unique<CastSource>(*given_, cast_schema(given_->schema(), cast));
  source_ = owned_.get();
  wholes_ = source_->schema();
  offsets_.resize(wholes_.size());
}

Placement flat_box(const TensorInfo& tensor, uint64_t offset, uint64_t bytes) {
  const unsigned unit = element_bytes(tensor.dtype);
  return {.tensor = {},
          .offset = {offset / unit},
          .shape = {bytes / unit},
          .tensor_shape = {tensor.bytes() / unit}};
}

Weights as_tensors(const std::vector<Shard>& shards) {
  Weights tensors;
  for (const auto& [info, offset, data, device] : shards) {
    const unsigned unit = element_bytes(info.dtype);
    if (!data.empty() && (offset > info.bytes() || data.size() > info.bytes() - offset ||
                          offset % unit != 0 || data.size() % unit != 0)) {
      throw InvalidArgument(concat(data.size(), " bytes at ", offset, " are no shard of tensor ",
                                   quote(info.name), ", which is ", describe(info)));
    }
    auto boxes = std::make_shared<std::vector<Placement>>();
    // The const_cast is safe, since the placements of a Tensor are only read.
    if (!data.empty())
      boxes->emplace_back(flat_box(info, offset, data.size())).data =
          const_cast<uint8_t*>(data.data());
    tensors.push_back({info, {}, device, std::move(boxes)});
  }
  return tensors;
}

Bytes identity_of(const Weights& weights) {
  Buffer<uint8_t> identity;
  WireWriter out(identity);
  for (const Tensor& tensor : weights) {
    if (tensor.placements || (tensor.device && Gpu::of(tensor.device.get()) == nullptr)) return {};
    write_tensor_info(tensor.info, out);
    out.fixed(reinterpret_cast<uintptr_t>(tensor.data.data()));
    out.varint(tensor.data.size());
    out.varint(reinterpret_cast<uintptr_t>(tensor.device.get()));
  }
  return {identity.begin(), identity.end()};
}

class ShareRanges::ShareReader final : public Reader {
 public:
  explicit ShareReader(const ShareRanges& source)
      : source_(source), inner_(source.share_.source().reader()) {}

  CellView peek(const Cell& cell) override {
    const Range& place = source_.places_[cell.tensor];
    return inner_->peek({place.tensor, place.offset + cell.offset, cell.size});
  }

 private:
  const ShareRanges& source_;
  std::unique_ptr<Reader> inner_;
};

ShareRanges::ShareRanges(const Share& share, const Schema& schema, std::span<const Range> ranges)
    : share_(share) {
  schema_ = schema_of_ranges(schema, ranges);
  ties_ = no_ties(schema_.size());
  for (const auto& [t, offset, size] : ranges) {
    const std::optional<size_t> i = find_tensor(share.wholes(), schema[t].name);
    if (!i || offset < share.offset(*i) || offset + size > share.offset(*i) + share.size(*i))
      throw Conflict(concat("tensor ", quote(schema[t].name),
                            " is no longer sharded as it was; publish again"));
    places_.push_back({*i, offset - share.offset(*i), size});
  }
}

GpuCell ShareRanges::on_gpu(const Cell& cell) const {
  const Range& place = places_[cell.tensor];
  return share_.source().on_gpu({place.tensor, place.offset + cell.offset, cell.size});
}

std::vector<Gpu*> ShareRanges::gpus() const {
  const std::vector<Gpu*> all = share_.gpus();
  std::vector<Gpu*> own;
  own.reserve(places_.size());
  for (const Range& place : places_) own.push_back(all[place.tensor]);
  return own;
}

std::unique_ptr<Source::Reader> ShareRanges::reader() const {
  return std::make_unique<ShareReader>(*this);
}

}  // namespace weightpulse
