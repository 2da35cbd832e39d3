#include "stream/publish/intake.h"

#include "base/text.h"
#include "stream/publish/committer.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// One tensor of the snapshot, with waiting edits and then new changes written over it.
class Changed final : public Source {
 public:
  /// `range` is its place in `snapshot`.
  Changed(const Source& snapshot, size_t range, const TensorInfo& tensor, const Edits& waiting,
          std::span<const int64_t> positions, ByteView values)
      : snapshot_(snapshot),
        tensor_(range),
        waiting_(waiting),
        positions_(positions),
        values_(values) {
    schema_ = {tensor};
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

[[noreturn]] void refuse_changes(const std::string& name) {
  throw InvalidArgument(concat("this step has no base, so it needs all of tensor ", quote(name)));
}

}  // namespace

void CopyingIntake::take(const Share& share) {
  copy_.add(share.source(), options_.stream.execution, "copying");
  const std::vector<Gpu*> gpus = share.gpus();
  for (size_t i = 0; i < share.wholes().size(); ++i)
    places_.try_emplace(share.wholes()[i].name, share.wholes()[i], share.offset(i), gpus[i]);
}

void CopyingIntake::add_changes(const std::string& name, std::span<const int64_t> /*positions*/,
                                ByteView /*values*/) {
  refuse_changes(name);
}

Share CopyingIntake::finish() {
  copy_.finish();
  Schema wholes;
  std::vector<uint64_t> offsets;
  std::vector<Gpu*> gpus;
  for (const TensorInfo& tensor : copy_.schema()) {
    const auto& [whole, offset, gpu] = places_.at(tensor.name);
    wholes.push_back(whole);
    offsets.push_back(offset);
    gpus.push_back(gpu);
  }
  return {copy_, std::move(wholes), std::move(offsets), std::move(gpus)};
}

ComparingIntake::ComparingIntake(const PublisherOptions& options, const ShardPlan& plan,
                                 const Source& snapshot, const Edits& waiting, const Digest& base)
    : StepIntake(options),
      plan_(plan),
      snapshot_(snapshot),
      waiting_(waiting),
      base_(base),
      is_awaited_(plan.is_held),
      edits_{cells_of(snapshot.schema(), snapshot.ties()), {}} {
  edits_.edits.resize(edits_.cells.size());
}

// `add_changes` builds on the waiting step's edits, and only those on the host are at hand.
std::optional<Digest> ComparingIntake::base() const {
  return waiting_.on_gpus.empty() ? std::optional(base_) : std::nullopt;
}

size_t ComparingIntake::claim(const TensorInfo& tensor) const {
  const std::optional<size_t> t = find_tensor(plan_.schema, tensor.name);
  if (!t)
    throw SchemaMismatch(concat("the stream has no tensor ", quote(tensor.name), kAnchorAdvice));
  if (plan_.schema[*t] != tensor) {
    throw SchemaMismatch(concat("tensor ", quote(tensor.name), " is ", describe(tensor), ", not ",
                                describe(plan_.schema[*t]), kAnchorAdvice));
  }
  if (!plan_.is_held[*t])
    throw Conflict(concat("tensor ", quote(tensor.name), " was another rank's; publish again"));
  if (!is_awaited_[*t])
    throw InvalidArgument(concat("the name ", quote(tensor.name), " appears twice"));
  return *t;
}

void ComparingIntake::take(const Share& share) {
  const Execution& execution = options_.stream.execution;
  std::vector<size_t> places;
  for (const TensorInfo& tensor : share.wholes()) places.push_back(claim(tensor));
  Part part;
  std::vector<Range> fresh;
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t t = places[i];
    const size_t first = share.source().ties()[i];
    for (const size_t r : plan_.own_of(t)) {
      const Range range = {t, plan_.own()[r].offset, plan_.own()[r].size};
      if (plan_.ties[t] == t) {
        part.ranges.push_back(whole_tensor(snapshot_.schema(), r));
        fresh.push_back(range);
      } else if (first == i || plan_.ties[places[first]] != plan_.ties[t]) {
        twin_crcs_.emplace_back(
            t, r, scan_crcs(ShareRanges(share, plan_.schema, {&range, 1}), execution).front());
      }
    }
  }
  const RangeSource before(snapshot_, part.ranges);
  const uint64_t start = segments_.size();
  Edits edits;
  part.encoded = write_segments(
      &before, ShareRanges(share, plan_.schema, fresh), before.ties(), options_.codec, execution,
      [&](ByteView bytes) { segments_.append(bytes); }, &edits);
  for (size_t i = 0; i < edits.cells.size(); ++i) {
    const size_t r = part.ranges[edits.cells[i].tensor].tensor;
    const auto first =
        std::ranges::lower_bound(edits_.cells, r, {}, &Cell::tensor) - edits_.cells.begin();
    edits_.edits[first + edits.cells[i].offset / kCellBytes] = std::move(edits.edits[i]);
  }
  edits_.on_gpus.append(std::move(edits.on_gpus));
  starts_.push_back(start);
  parts_.push_back(std::move(part));
  for (const size_t t : places) is_awaited_[t] = false;
}

void ComparingIntake::add_changes(const std::string& name, std::span<const int64_t> positions,
                                  ByteView values) {
  if (!base()) refuse_changes(name);
  const std::optional<size_t> found = find_tensor(plan_.schema, name);
  const size_t t = claim(found ? plan_.schema[*found] : TensorInfo{name});
  // Only a lone rank takes changes, so one range holds all of the tensor.
  const Changed changed(snapshot_, *plan_.own_of(t).begin(), plan_.schema[t], waiting_, positions,
                        values);
  take(Share(changed));
}

Encoded ComparingIntake::finish(const Sink& sink, Edits& edits) {
  if (const auto missing = std::find(is_awaited_.begin(), is_awaited_.end(), true);
      missing != is_awaited_.end()) {
    throw SchemaMismatch(concat("tensor ", quote(plan_.schema[missing - is_awaited_.begin()].name),
                                " did not come", kAnchorAdvice));
  }
  Joined joined = join(snapshot_.schema(), snapshot_.ties(), parts_);
  for (const auto& [t, r, crc] : twin_crcs_) {
    if (crc != joined.encoded.new_crcs[r])
      throw Conflict(
          concat("tensor ", quote(plan_.schema[t].name), " is no longer tied; publish again"));
  }
  Buffer<uint8_t> bytes;
  for (const Run& run : joined.runs) {
    for (const uint64_t end = starts_[run.part] + run.size; starts_[run.part] < end;
         starts_[run.part] += bytes.size()) {
      segments_.read(starts_[run.part],
                     bytes.reset(std::min<uint64_t>(kCellBytes, end - starts_[run.part])));
      sink(bytes);
    }
  }
  edits = std::move(edits_);
  return std::move(joined.encoded);
}

}  // namespace weightpulse
