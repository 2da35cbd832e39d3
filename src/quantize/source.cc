#include "quantize/source.h"

#include "base/text.h"
#include "quantize/on_host.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

using kernels::Bounds;
using kernels::Part;

/// `gpu` is null unless a GPU has the input as plain row-major memory.
GpuCell place_of(const Input& input) {
  const GpuCell place = input.share->source().on_gpu({input.index, 0, 0});
  return place.gpu != nullptr && !place.gpu->is_pinned() && place.data != nullptr ? place
                                                                                  : GpuCell();
}

/// The task that writes the rows of `part` from `from` to `to`, whose row 0 is at byte `shift`.
gpu::QuantizeTask task_for(const GpuCell& place, const NamedMatrix& named, Part part, uint32_t from,
                           uint32_t to, int64_t shift) {
  gpu::QuantizeTask task = {named.matrix, part, from, to, shift};
  task.matrix.data = place.data + named.start;
  return task;
}

/// The rows of a matrix from `top` to `bottom`, whose bounds are wanted.
struct Survey {
  const Input* input;
  NamedMatrix named;
  uint32_t top;
  uint32_t bottom;
  std::vector<Bounds> bounds = {};
};

void run_surveys(std::vector<Survey>& surveys, unsigned threads) {
  std::vector<Survey*> on_host;
  std::map<Gpu*, std::vector<Survey*>> on_gpus;
  for (Survey& survey : surveys) {
    const kernels::Matrix& matrix = survey.named.matrix;
    survey.bounds.resize(divide_up(survey.bottom - survey.top, matrix.format.height) *
                         matrix.across());
    Gpu* gpu = place_of(*survey.input).gpu;
    (gpu != nullptr ? on_gpus[&gpu->keeper(false)] : on_host).push_back(&survey);
  }
  const auto rows_of = [](const Survey& survey) {
    const kernels::Matrix& matrix = survey.named.matrix;
    return std::pair(matrix.rows_of(Part::kBounds, survey.top),
                     matrix.rows_of(Part::kBounds, survey.bottom));
  };
  for (const auto& [keeper, all] : on_gpus) {
    size_t size = 0;
    for (const Survey* survey : all) size += survey->bounds.size() * sizeof(Bounds);
    const gpu::Memory memory = keeper->allocate(size);
    GpuFill fill;
    uint8_t* next = memory.get();
    for (const Survey* survey : all) {
      GpuCell cell = place_of(*survey->input);
      const auto [from, to] = rows_of(*survey);
      const int64_t shift = -int64_t{from} * survey->named.matrix.row_bytes(Part::kBounds);
      cell.quantized = {task_for(cell, survey->named, Part::kBounds, from, to, shift)};
      const size_t bytes = survey->bounds.size() * sizeof(Bounds);
      fill.add(std::move(cell), *keeper, {std::exchange(next, next + bytes), bytes});
    }
    fill.run();
    Bytes results(size);
    keeper->read(flat_rows(memory.get(), size), results);
    const uint8_t* from = results.data();
    for (Survey* survey : all) {
      for (Bounds& bounds : survey->bounds) bounds = load<Bounds>(std::exchange(from, from + 8));
    }
  }
  std::vector<HostQuantizer> workers(threads);
  parallel_for(on_host.size(), threads, [&](size_t i, unsigned thread) {
    Survey& survey = *on_host[i];
    const auto [from, to] = rows_of(survey);
    workers[thread].write(*survey.input, survey.named, Part::kBounds, from, to,
                          reinterpret_cast<uint8_t*>(survey.bounds.data()));
  });
}

/// Calls `visit` with the key and the rows of each band that other ranks share.
template <typename Visit>
void each_shared_band(const TensorPlan& plan, const NamedMatrix& named, const Visit& visit) {
  const kernels::Matrix& matrix = named.matrix;
  const uint32_t last = (matrix.end - 1) / matrix.band() * matrix.band();
  for (const uint32_t top : std::set{matrix.top(), last}) {
    const uint32_t bottom = std::min(top + matrix.band(), matrix.rows);
    if (top >= matrix.first && bottom <= matrix.end) continue;
    // Fused experts share a name, so the key says where in the whole tensor the matrix starts.
    const uint64_t row = uint64_t{matrix.columns} * kernels::bytes_of(matrix.given);
    visit(concat(top, " ", plan.input.offset() + named.start - matrix.first * row, " ", named.name),
          top, bottom);
  }
}

class QuantizedSource final : public Source {
 public:
  QuantizedSource(std::vector<TensorPlan> plans, const BandBounds& shared)
      : plans_(std::move(plans)) {
    for (const TensorPlan& plan : plans_) {
      for (const Output& output : plan.outputs) tensors_.push_back({&plan, &output});
    }
    std::ranges::sort(tensors_, {},
                      [](const Held& held) -> auto& { return held.output->whole.name; });
    std::map<std::tuple<const Share*, size_t, DType>, size_t> firsts;
    for (const auto& [plan, output] : tensors_) {
      const TensorInfo& whole = output->whole;
      if (!wholes.empty() && wholes.back().name == whole.name)
        throw InvalidArgument(concat("the name ", quote(whole.name), " appears twice"));
      const Input& input = plan->input;
      const std::tuple memory(input.share.get(), input.share->source().ties()[input.index],
                              whole.dtype);
      ties_.push_back(std::holds_alternative<Output::Copied>(output->content)
                          ? firsts.try_emplace(memory, ties_.size()).first->second
                          : ties_.size());
      schema_.push_back(output->size == whole.bytes()
                            ? whole
                            : flat_tensor(whole.name, whole.dtype, output->size));
      wholes.push_back(whole);
      offsets.push_back(output->offset);
    }
    make_tables(shared);
  }

  std::unique_ptr<Reader> reader() const override { return std::make_unique<HostReader>(*this); }

  GpuCell on_gpu(const Cell& cell) const override {
    const auto& [plan, output] = tensors_[cell.tensor];
    const Input& input = plan->input;
    if (std::holds_alternative<Output::Copied>(output->content)) {
      const DType dtype = output->whole.dtype;
      const Source& source = input.share->source();
      if (dtype == input.whole().dtype) return source.on_gpu({input.index, cell.offset, cell.size});
      if (input.whole().dtype != DType::kF32) return {};
      GpuCell wide = source.on_gpu({input.index, 2 * cell.offset, 2 * cell.size});
      wide.narrowing = dtype == DType::kBF16 ? gpu::Narrowing::kToBf16 : gpu::Narrowing::kToF16;
      return wide;
    }
    const auto* coded = std::get_if<Output::Coded>(&output->content);
    GpuCell place = coded != nullptr ? place_of(input) : GpuCell();
    if (place.gpu == nullptr) return {};
    place.name = input.whole().name;
    each_matrix(cell, [&](const NamedMatrix& named, uint32_t from, uint32_t to, int64_t shift) {
      kernels::Matrix& matrix =
          place.quantized.emplace_back(task_for(place, named, coded->part, from, to, shift)).matrix;
      if (matrix.known == nullptr) return;
      const Table& table = tables_.at(&place.gpu->keeper(false));
      matrix.known =
          reinterpret_cast<Bounds*>(table.on_gpu.get()) + (matrix.known - table.on_host.data());
    });
    return place;
  }

  Schema wholes;
  std::vector<uint64_t> offsets;

 private:
  struct Held {
    const TensorPlan* plan;
    const Output* output;
  };
  /// The entries of Matrix::known for the matrices on one GPU, or on none.
  struct Table {
    size_t size = 0;
    std::vector<Bounds> on_host = {};
    gpu::Memory on_gpu = {};
  };

  class HostReader final : public Reader {
   public:
    explicit HostReader(const QuantizedSource& source) : source_(source) {}

    CellView peek(const Cell& cell) override {
      const Held& held = source_.tensors_[cell.tensor];
      const auto& content = held.output->content;
      if (const auto* bytes = std::get_if<Bytes>(&content))
        return {bytes->data() + cell.offset, cell.size};
      if (const auto* global = std::get_if<Output::Global>(&content)) {
        store(bytes_.reset(4).data(), held.plan->matrices[global->matrix].matrix.format.global);
        return {bytes_.data() + cell.offset, cell.size};
      }
      if (const auto* coded = std::get_if<Output::Coded>(&content))
        return quantize(cell, held.plan->input, coded->part);
      return convert(cell, held.plan->input, held.output->whole.dtype);
    }

   private:
    CellView quantize(const Cell& cell, const Input& input, Part part) {
      bytes_.clear();
      std::optional<size_t> skipped;
      source_.each_matrix(
          cell, [&](const NamedMatrix& named, uint32_t from, uint32_t to, int64_t shift) {
            const size_t row = named.matrix.row_bytes(part);
            if (!skipped) skipped = -shift - from * row;
            quantizer_.write(input, named, part, from, to, bytes_.room((to - from) * row));
            bytes_.extend((to - from) * row);
          });
      return {bytes_.data() + skipped.value_or(0), cell.size};
    }

    CellView convert(const Cell& cell, const Input& input, DType dtype) {
      const DType given = input.whole().dtype;
      if (given == dtype) return quantizer_.peek(input, cell.offset, cell.size);
      const size_t size = element_bytes(dtype);
      const size_t count = cell.size / size;
      const CellView view = quantizer_.peek(input, cell.offset / size * element_bytes(given),
                                            count * element_bytes(given));
      if (given == DType::kF32) return {view.data, cell.size, cast_kernel(dtype)};
      convert_floats(view.data, number_of(given), count, bytes_.reset(cell.size).data(),
                     number_of(dtype));
      return {bytes_.data(), cell.size};
    }

    const QuantizedSource& source_;
    HostQuantizer quantizer_;
    Buffer<uint8_t> bytes_;
  };

  /// Calls `visit` for each matrix that a cell of a coded tensor touches, with the rows of the part
  /// that the cell touches, and the byte of the cell at which row 0 would start.
  template <typename Visit>
  void each_matrix(const Cell& cell, const Visit& visit) const {
    const auto& [plan, output] = tensors_[cell.tensor];
    const auto& [part, first, count] = std::get<Output::Coded>(output->content);
    const kernels::Matrix& like = plan->matrices[first].matrix;
    const uint64_t row = like.row_bytes(part);
    const uint64_t each = row * like.rows_of(part, like.rows);
    // These count bytes from the start of the first matrix that is held.
    const uint64_t begin = like.rows_of(part, like.first) * row + cell.offset;
    const uint64_t end = begin + cell.size;
    for (uint64_t m = begin / each; cell.size != 0 && m * each < end; ++m) {
      const uint64_t start = m * each;
      visit(plan->matrices[first + m], (std::max(begin, start) - start) / row,
            divide_up(std::min(end - start, each), row), static_cast<int64_t>(start - begin));
    }
  }

  /// A block of one row is found again cheaply, and a table of such blocks would be large.
  void make_tables(const BandBounds& shared) {
    std::vector<std::tuple<const TensorPlan*, NamedMatrix*, Table*, size_t>> listed;
    for (TensorPlan& plan : plans_) {
      for (NamedMatrix& named : plan.matrices) {
        if (named.matrix.format.height == 1 && !is_straddled(named.matrix)) continue;
        Gpu* gpu = place_of(plan.input).gpu;
        Table& table = tables_[gpu != nullptr ? &gpu->keeper(false) : nullptr];
        listed.emplace_back(&plan, &named, &table, table.size);
        table.size += named.matrix.blocks();
      }
    }
    for (auto& [keeper, table] : tables_) table.on_host.assign(table.size, kernels::kUnknown);
    for (const auto& [plan, named, table, at] : listed) {
      kernels::Matrix& matrix = named->matrix;
      matrix.known = &table->on_host[at];
      if (!is_straddled(matrix)) continue;
      each_shared_band(*plan, *named,
                       [&](const std::string& key, uint32_t top, uint32_t /*bottom*/) {
                         std::ranges::copy(shared.at(key), matrix.known + matrix.block_at(top));
                       });
    }
    for (auto& [keeper, table] : tables_) {
      if (keeper == nullptr) continue;
      const ByteView bytes = {reinterpret_cast<const uint8_t*>(table.on_host.data()),
                              table.size * sizeof(Bounds)};
      table.on_gpu = keeper->allocate(bytes.size());
      keeper->write(flat_rows(table.on_gpu.get(), bytes.size()), bytes);
    }
  }

  std::vector<TensorPlan> plans_;
  std::vector<Held> tensors_;
  std::map<Gpu*, Table> tables_;
};

}  // namespace

bool is_straddled(const kernels::Matrix& matrix) {
  return matrix.first != matrix.top() || matrix.end != matrix.bottom();
}

BandBounds measure_shared_bands(std::span<const TensorPlan> plans) {
  std::vector<Survey> surveys;
  std::vector<std::string> keys;
  for (const TensorPlan& plan : plans) {
    for (const NamedMatrix& named : plan.matrices) {
      if (!is_straddled(named.matrix)) continue;
      each_shared_band(plan, named, [&](std::string key, uint32_t top, uint32_t bottom) {
        surveys.push_back({&plan.input, named, top, bottom});
        keys.push_back(std::move(key));
      });
    }
  }
  run_surveys(surveys, 1);
  BandBounds bounds;
  for (size_t i = 0; i < keys.size(); ++i) bounds[keys[i]] = std::move(surveys[i].bounds);
  return bounds;
}

void measure_largest(std::span<const TensorPlan> plans, std::map<std::string, uint32_t>& largest,
                     const Execution& execution) {
  std::vector<Survey> surveys;
  uint64_t bytes = 0;
  for (const TensorPlan& plan : plans) {
    for (NamedMatrix named : plan.matrices) {
      kernels::Matrix& matrix = named.matrix;
      if (matrix.format.scaling != kernels::Scaling::kUnderGlobal) continue;
      matrix.format.height = 16;
      matrix.format.width = matrix.columns;
      surveys.push_back({&plan.input, named, matrix.top(), matrix.bottom()});
      bytes += uint64_t{matrix.end - matrix.first} * matrix.columns;
    }
  }
  run_surveys(surveys, threads_for(execution, bytes));
  for (const Survey& survey : surveys) {
    uint32_t& found = largest[survey.named.name];
    for (const Bounds& bounds : survey.bounds) found = std::max(found, bounds.largest());
  }
}

Share quantized_share(std::vector<TensorPlan> plans, const BandBounds& shared) {
  auto source = std::make_unique<QuantizedSource>(std::move(plans), shared);
  Schema wholes = std::move(source->wholes);
  std::vector<uint64_t> offsets = std::move(source->offsets);
  return {std::move(source), std::move(wholes), std::move(offsets)};
}

}  // namespace weightpulse
