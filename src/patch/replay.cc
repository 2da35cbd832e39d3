#include "patch/replay.h"

#include "base/text.h"

namespace weightpulse {
namespace {

[[noreturn]] void throw_wrong_base(const Chain& chain, const Digest& held,
                                   std::string_view detail) {
  const std::string_view note = held == chain.last().target ? " (already its result)" : detail;
  throw WrongBase(concat(chain.label(), " needs weights ",
                         short_hex(chain.first().base.value_or(Digest())), ", but these are ",
                         short_hex(held), note));
}

bool are_all_of(std::span<const Segment> segments, const Cell& cell) {
  size_t dense = 0;
  for (const Segment& segment : segments)
    dense += segment.coding == Coding::kDense ? segment.range.size : 0;
  return dense == cell.size;
}

}  // namespace

Chain::Chain(std::span<const Patch> patches) {
  if (patches.empty()) throw InvalidArgument("no patches were given");
  for (const Patch& patch : patches) {
    const Container& next = patch.container();
    const std::optional<Digest>& base = next.index().base;
    if (!base) {
      patches_.clear();
    } else if (!patches_.empty()) {
      const std::string& previous = patches_.back().container().label();
      if (*base != last().target) {
        throw BaseMismatch(concat(next.label(), " needs weights ", short_hex(*base), ", but ",
                                  previous, " gives ", short_hex(last().target),
                                  "; check the order of the patches"));
      }
      check_same_schema(last().with_schema().schema, previous, next.index().with_schema().schema,
                        next.label());
    }
    patches_.push_back(patch);
  }
}

std::string Chain::label() const {
  const std::string& label = patches_.front().container().label();
  return patches_.size() == 1 ? label : concat("the chain from ", label);
}

Ties Chain::ties(const Source* base) const {
  Ties ties = first().ties;
  if (first().base) {
    if (base == nullptr)
      throw BaseMismatch(concat(label(), " is not an anchor, so it needs base weights"));
    check_same_schema(first().schema, label(), base->schema(), "these weights");
    ties = common_ties(ties, base->ties());
  }
  for (const Patch& patch : patches_)
    ties = common_ties(ties, patch.container().index().with_schema().ties);
  return ties;
}

bool Chain::touches(const Cell& cell) const {
  return std::ranges::any_of(patches_, [&](const Patch& patch) {
    return !patch.container().index().segments_in(cell).empty();
  });
}

bool Chain::replaces(const Cell& cell) const {
  return std::ranges::any_of(patches_, [&](const Patch& patch) {
    return are_all_of(patch.container().index().segments_in(cell), cell);
  });
}

bool CellReplayer::collect_steps(const Cell& cell) {
  bool from_patch = false;
  steps_.clear();
  for (const Patch& patch : chain_->patches()) {
    const auto segments = patch.container().index().segments_in(cell);
    if (are_all_of(segments, cell)) {
      steps_.clear();
      from_patch = true;
    }
    for (const Segment& segment : segments) steps_.push_back({&patch.container(), &segment});
  }
  return from_patch;
}

Remainders CellReplayer::decode(const Step& step, ByteView before, MutableByteView dense_out) {
  const Segment& segment = *step.segment;
  const DType dtype = step.patch->index().with_schema().schema[segment.range.tensor].dtype;
  const ByteView stored = step.patch->read(segment, stored_);
  try {
    if (segment.coding != Coding::kDense)
      return coder_.decode(segment.coding, stored, before, dtype);
    coder_.decode_dense(stored, dtype, dense_out);
    return {};
  } catch (const CorruptData& error) {
    step.patch->corrupt(segment.range.tensor, error.what());
  }
}

std::optional<Remainders> CellReplayer::apply_steps(const Cell& cell, MutableByteView bytes) {
  std::optional<Remainders> whole;
  for (const Step& step : steps_) {
    const Cell& range = step.segment->range;
    const MutableByteView part = bytes.subspan(range.offset - cell.offset, range.size);
    whole = decode(step, part, part);
    if (step.segment->coding != Coding::kDense) coder_.changes().write_to(part.data());
    if (step.segment->coding == Coding::kDense || range.size != cell.size) whole.reset();
  }
  return whole;
}

CellReplayer::Result CellReplayer::run(const Cell& cell, ByteView old) {
  Result result;
  result.from_patch = collect_steps(cell);
  result.touched = !steps_.empty();
  result.bytes = old;
  if (steps_.size() == 1 && !result.from_patch && steps_[0].segment->range.size == cell.size) {
    result.remainders = decode(steps_[0], old, {});
    result.changes = &coder_.changes();
    return result;
  }
  const auto remainder = kernels::active().remainder;
  result.remainders.before = result.remainders.after = remainder(old);
  if (!result.touched) return result;
  const MutableByteView bytes = bytes_.reset(cell.size);
  if (!result.from_patch) std::ranges::copy(old, bytes.begin());
  const std::optional<Remainders> last = apply_steps(cell, bytes);
  result.remainders.after = last ? last->after : remainder(bytes);
  result.bytes = bytes;
  return result;
}

ByteView CellReplayer::bytes_of(const Result& result) {
  if (result.changes == nullptr) return result.bytes;
  std::ranges::copy(result.bytes, bytes_.reset(result.bytes.size()).begin());
  result.changes->write_to(bytes_.data());
  return bytes_;
}

Edit CellReplayer::edit_of(const Result& result, ByteView old, DType dtype) {
  if (!result.touched) return {};
  if (result.changes == nullptr) {
    coder_.compare(old, {result.bytes.data(), result.bytes.size()}, traits(dtype).lane_bytes);
  }
  return {old, coder_.changes()};
}

void CellReplayer::rebuild(const Cell& cell, MutableByteView out) {
  collect_steps(cell);
  apply_steps(cell, out);
}

void replay_and_prove(const Chain& chain, const Source* base, const Ties& ties,
                      const Execution& execution, std::string_view stage, const CellVisitor& visit,
                      const std::function<const GpuReplay&()>& on_gpus) {
  const Index& last = chain.last();
  const std::optional<Digest>& needed = chain.first().base;
  const std::vector<Cell> cells = cells_of(last.schema, ties);
  std::vector<uint64_t> before(cells.size());
  std::vector<uint64_t> after(cells.size());
  try {
    const GpuReplay* gpu_replay = on_gpus ? &on_gpus() : nullptr;
    for_each_cell(cells, execution, stage, [&] {
      return [&, reader = needed ? base->reader() : nullptr,
              replayer = CellReplayer(chain)](size_t i) mutable {
        if (const GpuReplay::Done* done = gpu_replay != nullptr ? gpu_replay->find(i) : nullptr) {
          before[i] = done->of_cell.before;
          after[i] = done->of_cell.after;
          return;
        }
        const ByteView old = reader ? reader->read(cells[i]) : ByteView();
        const CellReplayer::Result result = replayer.run(cells[i], old);
        before[i] = result.remainders.before;
        after[i] = result.remainders.after;
        visit(i, old, result, replayer);
      };
    });
  } catch (const CorruptData&) {
    // Even an intact relative patch fails to decode against the wrong weights, so check the base.
    if (!needed) throw;
    if (const Digest held = scan(*base, execution); held != *needed)
      throw_wrong_base(chain, held, "");
    throw;
  }

  const std::vector<uint64_t> crcs = tensor_crcs(last.schema, ties, after);
  const auto wrong = static_cast<size_t>(std::ranges::mismatch(crcs, last.crcs).in1 - crcs.begin());
  if (needed) {
    const Digest held = digest_of(last.schema, tensor_crcs(last.schema, ties, before));
    if (held != *needed) {
      throw_wrong_base(chain, held,
                       wrong == crcs.size()
                           ? ""
                           : concat(" (tensor ", quote(last.schema[wrong].name), " differs)"));
    }
  }
  if (wrong != crcs.size()) {
    throw CorruptData(concat(chain.label(), ", tensor ", quote(last.schema[wrong].name),
                             ": the decoded bytes do not match the target digest"));
  }
}

class PatchedSource::PatchedReader final : public Reader {
 public:
  explicit PatchedReader(const PatchedSource& source)
      : base_(source.chain_.first().base ? source.base_->reader() : nullptr),
        replayer_(source.chain_) {}

  CellView peek(const Cell& cell) override {
    const ByteView bytes =
        replayer_.bytes_of(replayer_.run(cell, base_ ? base_->read(cell) : ByteView()));
    return {bytes.data(), bytes.size()};
  }

 private:
  std::unique_ptr<Reader> base_;
  CellReplayer replayer_;
};

PatchedSource::PatchedSource(const Source* base, std::span<const Patch> patches)
    : base_(base), chain_(patches) {
  schema_ = chain_.last().schema;
  ties_ = chain_.ties(base);
}

std::unique_ptr<Source::Reader> PatchedSource::reader() const {
  return std::make_unique<PatchedReader>(*this);
}

bool PatchedSource::keeps(const Cell& cell) const { return !chain_.touches(cell); }

Digest PatchedSource::prove(const Execution& execution, std::string_view stage,
                            const std::function<void(const Cell&, ByteView)>& visit) const {
  const std::vector<Cell> cells = cells_of(schema_, ties_);
  replay_and_prove(
      chain_, base_, ties_, execution, stage,
      [&](size_t i, ByteView /*old*/, const CellReplayer::Result& result, CellReplayer& replayer) {
        if (visit) visit(cells[i], replayer.bytes_of(result));
      });
  return chain_.last().target;
}

}  // namespace weightpulse
