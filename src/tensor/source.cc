#include "tensor/source.h"

#include <weightpulse/error.h>

#include <set>

#include "base/text.h"

namespace weightpulse {

ByteView Source::Reader::read(const Cell& cell) {
  const CellView view = peek(cell);
  if (view.cast == nullptr) return {view.data, view.size};
  view.cast(view.data, view.size / 2, cast_.reset(view.size).data());
  return cast_;
}

void check_cast_target(DType dtype) {
  if (dtype != DType::kBF16 && dtype != DType::kF16 && dtype != DType::kF32) {
    throw InvalidArgument(concat("cannot cast to ", to_string(dtype),
                                 "; use bfloat16 or float16, or convert the tensors yourself"));
  }
}

kernels::CastKernel cast_kernel(DType dtype) {
  return dtype == DType::kBF16 ? kernels::active().to_bf16 : kernels::active().to_f16;
}

class CastSource::CastReader final : public Reader {
 public:
  explicit CastReader(const CastSource& source) : source_(source), inner_(source.inner_.reader()) {}

  CellView peek(const Cell& cell) override {
    const DType dtype = source_.schema()[cell.tensor].dtype;
    if (dtype == source_.inner_.schema()[cell.tensor].dtype) return inner_->peek(cell);
    const ByteView wide = inner_->read({cell.tensor, 2 * cell.offset, 2 * cell.size});
    return {wide.data(), cell.size, cast_kernel(dtype)};
  }

 private:
  const CastSource& source_;
  std::unique_ptr<Reader> inner_;
};

Schema cast_schema(Schema schema, const Cast& cast) {
  check_cast_target(cast.dtype);
  if (cast.dtype == DType::kF32) return schema;
  const std::vector<std::string> found = cast.scales_by_context(schema);
  const std::set<std::string> scales(found.begin(), found.end());
  for (TensorInfo& tensor : schema) {
    if (tensor.dtype == DType::kF32 && !cast.keeps(tensor.name) && !scales.contains(tensor.name))
      tensor.dtype = cast.dtype;
  }
  return schema;
}

void check_keep(const Schema& schema, const Cast& cast) {
  for (const std::string& pattern : cast.keep) {
    const Cast alone = {.keep = {pattern}};
    if (std::ranges::none_of(schema,
                             [&](const TensorInfo& tensor) { return alone.keeps(tensor.name); }))
      throw InvalidArgument(concat("no tensor matches the keep pattern ", quote(pattern)));
  }
}

CastSource::CastSource(const Source& inner, const Cast& cast)
    : CastSource(inner, cast_schema(inner.schema(), cast)) {
  check_keep(schema_, cast);
}

CastSource::CastSource(const Source& inner, Schema wire) : inner_(inner) {
  schema_ = std::move(wire);
  // Two tied tensors become untied if only one of them is cast.
  std::vector<size_t> dtypes;
  dtypes.reserve(schema_.size());
  for (const TensorInfo& tensor : schema_) dtypes.push_back(static_cast<size_t>(tensor.dtype));
  const Ties& ties = inner.ties();
  ties_ = ties == no_ties(ties.size()) ? ties : common_ties(ties, dtypes);
}

std::unique_ptr<Source::Reader> CastSource::reader() const {
  return std::make_unique<CastReader>(*this);
}

GpuCell CastSource::on_gpu(const Cell& cell) const {
  const DType dtype = schema_[cell.tensor].dtype;
  if (dtype == inner_.schema()[cell.tensor].dtype) return inner_.on_gpu(cell);
  GpuCell wide = inner_.on_gpu({cell.tensor, 2 * cell.offset, 2 * cell.size});
  wide.narrowing = dtype == DType::kBF16 ? gpu::Narrowing::kToBf16 : gpu::Narrowing::kToF16;
  return wide;
}

bool is_on_gpus(const Source& source) {
  for (size_t t = 0; t < source.schema().size(); ++t) {
    if (source.on_gpu({t, 0, 0}).gpu != nullptr) return true;
  }
  return false;
}

std::vector<Gpu*> gpus_of(const Source& source) {
  std::vector<Gpu*> gpus;
  for (size_t t = 0; t < source.schema().size(); ++t) {
    const Gpu* gpu = source.on_gpu({t, 0, 0}).gpu;
    gpus.push_back(gpu != nullptr ? &gpu->keeper(false) : nullptr);
  }
  return gpus;
}

namespace {

/// The CRC remainder of each of `cells`, or an empty entry if no GPU hashed the cell.
std::vector<std::optional<uint64_t>> hash_on_gpus(const Source& source,
                                                  const std::vector<Cell>& cells) {
  GpuComparison comparison;
  for (size_t i = 0; i < cells.size(); ++i) {
    const GpuCell cell = source.on_gpu(cells[i]);
    if (cell.gpu == nullptr || cell.gpu->is_pinned()) continue;
    comparison.add(
        {{.held = flat_region(nullptr, cells[i].size), .only_hashes = true}, cell.gpu, cell, i});
  }
  std::vector<std::optional<uint64_t>> remainders(cells.size());
  for (const GpuComparison::Item& item : comparison.run())
    remainders[item.number] = item.task.after;
  return remainders;
}

}  // namespace

std::vector<uint64_t> scan_crcs(const Source& source, const Execution& execution,
                                std::string_view stage,
                                const std::function<void(const Cell&, ByteView)>& visit) {
  const std::vector<Cell> cells = cells_of(source.schema(), source.ties());
  std::vector<uint64_t> remainders(cells.size());
  std::vector<std::optional<uint64_t>> hashed(cells.size());
  if (!visit) hashed = hash_on_gpus(source, cells);
  for_each_cell(cells, execution, stage, [&] {
    return [&, reader = source.reader()](size_t i) {
      if (hashed[i]) {
        remainders[i] = *hashed[i];
        return;
      }
      const ByteView bytes = reader->read(cells[i]);
      remainders[i] = kernels::active().remainder(bytes);
      if (visit) visit(cells[i], bytes);
    };
  });
  return tensor_crcs(source.schema(), source.ties(), remainders);
}

Digest scan(const Source& source, const Execution& execution, std::string_view stage,
            const std::function<void(const Cell&, ByteView)>& visit) {
  return digest_of(source.schema(), scan_crcs(source, execution, stage, visit));
}

}  // namespace weightpulse
