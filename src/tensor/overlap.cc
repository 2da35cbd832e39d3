#include "tensor/overlap.h"

#include <algorithm>
#include <numeric>

namespace weightpulse {
namespace {

/// Finds whether some numbers of steps along the axes add up to a distance. The longest stride is
/// tried first, so the strides of real tensors leave two or three choices at each axis.
class StepSearch {
 public:
  void add(uint64_t stride, uint64_t most_steps) {
    if (stride == 0 || most_steps == 0) return;
    const auto place = std::ranges::lower_bound(terms_, stride, std::greater(), &Term::stride);
    if (place != terms_.end() && place->stride == stride) {
      place->most_steps += most_steps;
    } else {
      terms_.insert(place, {stride, most_steps});
    }
  }

  void add(const Footprint& footprint) {
    add(1, footprint.run - 1);
    for (const auto& [size, stride] : footprint.axes) add(stride, size - 1);
  }

  bool reaches(uint64_t distance) {
    terms_.emplace_back();
    for (size_t i = terms_.size() - 1; i-- > 0;) {
      terms_[i].reach = terms_[i + 1].reach + terms_[i].stride * terms_[i].most_steps;
      terms_[i].divisor = std::gcd(terms_[i + 1].divisor, terms_[i].stride);
    }
    return search(0, distance);
  }

 private:
  struct Term {
    uint64_t stride = 0;
    uint64_t most_steps = 0;
    uint64_t reach = 0;  ///< `reach` and `divisor` cover this term and all later terms.
    uint64_t divisor = 0;
  };

  bool search(size_t i, uint64_t distance) {
    const Term& term = terms_[i];
    if (distance == 0 || ++tries_ > kMostTries) return true;
    if (distance > term.reach || distance % term.divisor != 0) return false;
    const uint64_t beyond = distance - std::min(distance, terms_[i + 1].reach);
    for (uint64_t steps = (beyond + term.stride - 1) / term.stride;
         steps <= std::min(term.most_steps, distance / term.stride); ++steps) {
      if (search(i + 1, distance - steps * term.stride)) return true;
    }
    return false;
  }

  static constexpr uint64_t kMostTries = 50'000'000;
  std::vector<Term> terms_;
  uint64_t tries_ = 0;
};

/// Whether two footprints share an address. Walks forwards from the start of `a`, and backwards
/// from the end of `b`.
bool meet(const Footprint& a, const Footprint& b) {
  StepSearch search;
  search.add(a);
  search.add(b);
  return search.reaches(b.last() - a.start);
}

/// Whether a footprint takes an address twice. Two elements at one address differ along some first
/// axis, so the box without that axis and the earlier axes must meet its own copies along that
/// axis.
bool meets_itself(Footprint rest) {
  while (!rest.axes.empty()) {
    const auto [size, stride] = rest.axes.back();
    rest.axes.pop_back();
    if (size == 1 || stride > rest.last() - rest.start) continue;
    Footprint copies = rest;
    copies.start += stride;
    copies.axes.push_back({size - 1, stride});
    if (meet(rest, copies)) return true;
  }
  return false;
}

}  // namespace

Footprint Footprint::of(const void* space, const Placement& box, unsigned width) {
  Footprint footprint = {space, reinterpret_cast<uintptr_t>(box.data), width};
  const Extents strides = strides_of(box);
  for (size_t i = 0; i < box.shape.size(); ++i)
    footprint.axes.push_back({box.shape[i], strides[i] * width});
  std::ranges::sort(footprint.axes, {}, &Axis::stride);
  return footprint;
}

uint64_t Footprint::last() const {
  uint64_t last = start + run - 1;
  for (const auto& [size, stride] : axes) last += (size - 1) * stride;
  return last;
}

std::optional<std::pair<size_t, size_t>> find_overlap(std::span<const Footprint> all) {
  std::vector<size_t> order(all.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return std::tuple(all[i].space, all[i].start, i); });
  std::vector<size_t> open;  // Earlier footprints that reach the current start.
  for (const size_t i : order) {
    if (meets_itself(all[i])) return std::pair(i, i);
    std::erase_if(open, [&](size_t earlier) {
      return all[earlier].space != all[i].space || all[earlier].last() < all[i].start;
    });
    for (const size_t earlier : open) {
      if (meet(all[earlier], all[i])) return std::pair(earlier, i);
    }
    open.push_back(i);
  }
  return std::nullopt;
}

}  // namespace weightpulse
