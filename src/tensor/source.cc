#include "tensor/source.h"

#include <fnmatch.h>
#include <weightpulse/error.h>

#include "base/text.h"

namespace weightpulse {

ByteView Source::Reader::read(const Cell& cell) {
  const Piece piece = peek(cell);
  if (piece.cast == nullptr) return {piece.data, piece.size};
  piece.cast(piece.data, piece.size / 2, cast_.reset(piece.size).data());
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

  Piece peek(const Cell& cell) override {
    const DType dtype = source_.schema()[cell.tensor].dtype;
    if (dtype == source_.inner_.schema()[cell.tensor].dtype) return inner_->peek(cell);
    const ByteView wide = inner_->read({cell.tensor, 2 * cell.offset, 2 * cell.size});
    return {wide.data(), cell.size, cast_kernel(dtype)};
  }

 private:
  const CastSource& source_;
  std::unique_ptr<Reader> inner_;
};

CastSource::CastSource(const Source& inner, const Cast& cast) : inner_(inner) {
  check_cast_target(cast.dtype);
  schema_ = inner.schema();
  std::vector<size_t> kept(schema_.size());
  for (const std::string& pattern : cast.keep) {
    bool used = false;
    for (size_t t = 0; t < schema_.size(); ++t) {
      const std::string& name = schema_[t].name;
      if (name != pattern && ::fnmatch(pattern.c_str(), name.c_str(), 0) != 0) continue;
      kept[t] = 1;
      used = true;
    }
    if (!used) throw InvalidArgument(concat("no tensor matches the keep pattern ", quote(pattern)));
  }
  for (size_t t = 0; t < schema_.size(); ++t) {
    if (kept[t] == 0 && schema_[t].dtype == DType::kF32) schema_[t].dtype = cast.dtype;
  }
  // A tie ends where only one side is kept.
  ties_ = cast.keep.empty() ? inner.ties() : common_ties(inner.ties(), kept);
}

std::unique_ptr<Source::Reader> CastSource::reader() const {
  return std::make_unique<CastReader>(*this);
}

Digest scan(const Source& source, const Execution& execution, std::string_view stage,
            const std::function<void(const Cell&, ByteView)>& visit) {
  const std::vector<Cell> cells = cells_of(source.schema(), source.ties());
  std::vector<uint64_t> remainders(cells.size());
  for_each_cell(cells, execution, stage, [&] {
    return [&, reader = source.reader()](size_t i) {
      const ByteView bytes = reader->read(cells[i]);
      remainders[i] = kernels::active().remainder(bytes);
      if (visit) visit(cells[i], bytes);
    };
  });
  return digest_of(source.schema(), tensor_crcs(source.schema(), source.ties(), remainders));
}

}  // namespace weightpulse
