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

void StepIntake::add(const Weights& tensors) {
  for (const Tensor& tensor : tensors) note(tensor.info);
  take(Share(tensors, options_.cast));
}

void StepIntake::add(const std::vector<Shard>& shards) {
  for (const Shard& shard : shards) note(shard.info);
  take(Share(shards, options_.cast));
}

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
  for (const std::string& name : options_.cast.scales_by_context(given_)) {
    if (std::get<TensorInfo>(places_.at(name)).dtype != DType::kF32)
      throw InvalidArgument(concat("dtype would round ", quote(name), ", which scales a quantised ",
                                   "tensor that comes apart from it; name it in keep"));
  }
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
                                 const Source& snapshot, Diff& diff, const Edits* waiting,
                                 const Digest& base)
    : StepIntake(options),
      plan_(plan),
      snapshot_(snapshot),
      diff_(diff),
      waiting_(waiting),
      base_(base),
      is_awaited_(plan.is_held) {}

std::optional<Digest> ComparingIntake::base() const {
  return waiting_ != nullptr ? std::optional(base_) : std::nullopt;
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
  std::vector<size_t> ranges;
  std::vector<Range> fresh;
  for (size_t i = 0; i < places.size(); ++i) {
    const size_t t = places[i];
    const size_t first = share.source().ties()[i];
    for (const size_t r : plan_.own_of(t)) {
      const Range range = {t, plan_.own()[r].offset, plan_.own()[r].size};
      if (plan_.ties[t] == t) {
        ranges.push_back(r);
        fresh.push_back(range);
      } else if (first == i || plan_.ties[places[first]] != plan_.ties[t]) {
        twin_crcs_.emplace_back(
            t, r, scan_crcs(ShareRanges(share, plan_.schema, {&range, 1}), execution).front());
      }
    }
  }
  if (!fresh.empty()) diff_.compare(ShareRanges(share, plan_.schema, fresh), ranges);
  for (const size_t t : places) is_awaited_[t] = false;
}

void ComparingIntake::add_changes(const std::string& name, std::span<const int64_t> positions,
                                  ByteView values) {
  if (!base()) refuse_changes(name);
  const std::optional<size_t> found = find_tensor(plan_.schema, name);
  const size_t t = claim(found ? plan_.schema[*found] : TensorInfo{name});
  // Only a lone rank takes changes, so one range holds all of the tensor.
  const Changed changed(snapshot_, *plan_.own_of(t).begin(), plan_.schema[t], *waiting_, positions,
                        values);
  take(Share(changed));
}

void ComparingIntake::finish() const {
  if (const auto missing = std::find(is_awaited_.begin(), is_awaited_.end(), true);
      missing != is_awaited_.end()) {
    throw SchemaMismatch(concat("tensor ", quote(plan_.schema[missing - is_awaited_.begin()].name),
                                " did not come", kAnchorAdvice));
  }
  if (twin_crcs_.empty()) return;
  const std::vector<uint64_t> crcs = diff_.summary().new_crcs;
  for (const auto& [t, r, crc] : twin_crcs_) {
    if (crc != crcs[r])
      throw Conflict(
          concat("tensor ", quote(plan_.schema[t].name), " is no longer tied; publish again"));
  }
}

}  // namespace weightpulse
