#include "stream/publish/intake.h"

#include "base/text.h"
#include "stream/publish/committer.h"

namespace weightpulse {

void Intake::add(const std::vector<Shard>& shards) { add(as_tensors(shards)); }

void StepIntake::fill(const std::function<void(Intake&)>& filler,
                      std::optional<Quantizer>& quantizer, Group& group) {
  if (quantizer) quantizing_.emplace(*quantizer);
  filler(*this);
  if (quantizing_) take(quantizing_->finish(group));
  quantizing_.reset();
}

void StepIntake::add(const Weights& tensors) {
  if (quantizing_) return take(quantizing_->add(Share(tensors, {})));
  for (const Tensor& tensor : tensors) note(tensor.info);
  take(Share(tensors, options_.cast));
}

void CopyingIntake::take(const Share& share) {
  copy_.add(share.source(), options_.stream.execution, "copying");
  const std::vector<Gpu*> gpus = share.gpus();
  for (size_t i = 0; i < share.wholes().size(); ++i)
    places_.try_emplace(share.wholes()[i].name, share.wholes()[i], share.offset(i), gpus[i]);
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
        tied_crcs_.emplace_back(
            t, r, scan_crcs(ShareRanges(share, plan_.schema, {&range, 1}), execution).front());
      }
    }
  }
  if (!fresh.empty()) diff_.compare(ShareRanges(share, plan_.schema, fresh), ranges);
  if (replicas_ != nullptr) replicas_->add(share, plan_);
  for (const size_t t : places) is_awaited_[t] = false;
}

void ComparingIntake::finish() const {
  if (const auto missing = std::find(is_awaited_.begin(), is_awaited_.end(), true);
      missing != is_awaited_.end()) {
    throw SchemaMismatch(concat("tensor ", quote(plan_.schema[missing - is_awaited_.begin()].name),
                                " did not come", kAnchorAdvice));
  }
  if (tied_crcs_.empty()) return;
  const std::vector<uint64_t> crcs = diff_.summary().new_crcs;
  for (const auto& [t, r, crc] : tied_crcs_) {
    if (crc != crcs[r])
      throw Conflict(
          concat("tensor ", quote(plan_.schema[t].name), " is no longer tied; publish again"));
  }
}

}  // namespace weightpulse
