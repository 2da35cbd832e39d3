#include "stream/publish/intake.h"

#include "base/text.h"
#include "tensor/memory_source.h"

namespace weightpulse {
namespace {

constexpr std::string_view kAdvice = "; to change the stream's tensors, publish an anchor";

/// One tensor of the snapshot, with waiting edits and then new changes written over it.
class Changed final : public Source {
 public:
  Changed(const Source& snapshot, size_t tensor, const Edits& waiting,
          std::span<const int64_t> positions, ByteView values)
      : snapshot_(snapshot),
        tensor_(snapshot.ties()[tensor]),
        waiting_(waiting),
        positions_(positions),
        values_(values) {
    schema_ = {snapshot.schema()[tensor]};
    ties_ = {0};
    const unsigned unit = element_bytes(schema_[0].dtype);
    const bool rising =
        std::ranges::adjacent_find(positions, std::greater_equal()) == positions.end();
    if (!rising || values.size() != positions.size() * unit ||
        (!positions.empty() && (positions.front() < 0 || static_cast<uint64_t>(positions.back()) >=
                                                             schema_[0].bytes() / unit))) {
      throw InvalidArgument(concat("the changes to tensor ", quote(schema_[0].name),
                                   " need rising positions within it, and a value for each"));
    }
  }

  std::unique_ptr<Reader> reader() const override {
    return std::make_unique<CopyingReader>(
        [this, old = std::shared_ptr(snapshot_.reader())](const Cell& cell, MutableByteView out) {
          std::ranges::copy(old->read({tensor_, cell.offset, cell.size}), out.begin());
          const auto edited = std::ranges::equal_range(
              waiting_.cells, std::pair(tensor_, cell.offset), {},
              [](const Cell& each) { return std::pair(each.tensor, each.offset); });
          if (!edited.empty())
            waiting_.edits[edited.begin() - waiting_.cells.begin()].write_to(out.data());
          const unsigned unit = element_bytes(schema_[0].dtype);
          const auto first = static_cast<int64_t>(cell.offset / unit);
          for (size_t i = std::ranges::lower_bound(positions_, first) - positions_.begin();
               i < positions_.size(); ++i) {
            const uint64_t at = (positions_[i] - first) * unit;
            if (at >= cell.size) break;
            std::copy_n(&values_[i * unit], unit, &out[at]);
          }
        });
  }

 private:
  const Source& snapshot_;
  size_t tensor_;
  const Edits& waiting_;
  std::span<const int64_t> positions_;
  ByteView values_;
};

}  // namespace

void CopyingIntake::add(const Weights& tensors) {
  const MemorySource given(tensors);
  copy_.add(CastSource(given, cast_schema(given.schema(), options_.cast)),
            options_.stream.execution, "copying");
}

void CopyingIntake::add_changes(const std::string& name, std::span<const int64_t> /*positions*/,
                                ByteView /*values*/) {
  throw InvalidArgument(concat("this step has no base, so it needs all of tensor ", quote(name)));
}

const Source& CopyingIntake::finish() {
  copy_.finish();
  check_keep(copy_.schema(), options_.cast);
  return copy_;
}

ComparingIntake::ComparingIntake(const PublisherOptions& options, const Source& snapshot,
                                 const Edits& waiting, const Digest& base)
    : options_(options),
      snapshot_(snapshot),
      waiting_(waiting),
      base_(base),
      claimed_(snapshot.schema().size()),
      edits_{cells_of(snapshot.schema(), snapshot.ties()), {}} {
  edits_.edits.resize(edits_.cells.size());
}

size_t ComparingIntake::claim(const TensorInfo& tensor) {
  const std::optional<size_t> t = find_tensor(snapshot_.schema(), tensor.name);
  if (!t) throw SchemaMismatch(concat("the stream has no tensor ", quote(tensor.name), kAdvice));
  if (snapshot_.schema()[*t] != tensor) {
    throw SchemaMismatch(concat("tensor ", quote(tensor.name), " is ", describe(tensor), ", not ",
                                describe(snapshot_.schema()[*t]), kAdvice));
  }
  if (claimed_[*t])
    throw InvalidArgument(concat("the name ", quote(tensor.name), " appears twice"));
  return *t;
}

void ComparingIntake::encode(const Source& source, const std::vector<size_t>& places) {
  const Execution& execution = options_.stream.execution;
  const Ties& ties = snapshot_.ties();
  Part part;
  std::vector<Range> fresh;
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t t = places[i];
    if (ties[t] == t) {
      part.ranges.push_back(whole_tensor(snapshot_.schema(), t));
      fresh.push_back(whole_tensor(source.schema(), i));
    } else if (source.ties()[i] == i || ties[places[source.ties()[i]]] != ties[t]) {
      twin_crcs_[t] =
          scan_crcs(RangeSource(source, {whole_tensor(source.schema(), i)}), execution).front();
    }
  }
  const RangeSource before(snapshot_, part.ranges);
  const uint64_t start = segments_.size();
  Edits edits;
  part.encoded = write_segments(
      &before, RangeSource(source, fresh), before.ties(), options_.codec, execution,
      [&](ByteView bytes) { segments_.append(bytes); }, &edits);
  for (size_t i = 0; i < edits.cells.size(); ++i) {
    const size_t t = part.ranges[edits.cells[i].tensor].tensor;
    const auto first =
        std::ranges::lower_bound(edits_.cells, t, {}, &Cell::tensor) - edits_.cells.begin();
    edits_.edits[first + edits.cells[i].offset / kCellBytes] = std::move(edits.edits[i]);
  }
  starts_.push_back(start);
  parts_.push_back(std::move(part));
  for (const size_t t : places) claimed_[t] = true;
}

void ComparingIntake::add(const Weights& tensors) {
  const MemorySource given(tensors);
  const CastSource source(given, cast_schema(given.schema(), options_.cast));
  std::vector<size_t> places;
  for (const TensorInfo& tensor : source.schema()) places.push_back(claim(tensor));
  encode(source, places);
}

void ComparingIntake::add_changes(const std::string& name, std::span<const int64_t> positions,
                                  ByteView values) {
  const std::optional<size_t> found = find_tensor(snapshot_.schema(), name);
  const size_t t = claim(found ? snapshot_.schema()[*found] : TensorInfo{name});
  encode(Changed(snapshot_, t, waiting_, positions, values), {t});
}

Index ComparingIntake::finish(const Sink& sink, Edits& edits) {
  const Schema& schema = snapshot_.schema();
  if (const auto missing = std::find(claimed_.begin(), claimed_.end(), false);
      missing != claimed_.end()) {
    throw SchemaMismatch(concat("tensor ", quote(schema[missing - claimed_.begin()].name),
                                " did not come", kAdvice));
  }
  Joined joined = join(schema, snapshot_.ties(), parts_);
  for (const auto& [t, crc] : twin_crcs_) {
    if (crc != joined.encoded.new_crcs[t])
      throw Conflict(concat("tensor ", quote(schema[t].name), " is no longer tied; publish again"));
  }
  write_header(sink);
  Buffer<uint8_t> bytes;
  for (const Run& run : joined.runs) {
    for (const uint64_t end = starts_[run.part] + run.size; starts_[run.part] < end;
         starts_[run.part] += bytes.size()) {
      segments_.read(starts_[run.part],
                     bytes.reset(std::min<uint64_t>(kCellBytes, end - starts_[run.part])));
      sink(bytes);
    }
  }
  Index index =
      index_of(schema, snapshot_.ties(), options_.codec, std::move(joined.encoded), false);
  write_tail(index, sink);
  edits = std::move(edits_);
  return index;
}

}  // namespace weightpulse
