#include "patch/join.h"

#include "kernels/crc.h"

namespace weightpulse {

Joined join(const Schema& schema, const Ties& ties, std::span<const Part> parts) {
  Joined joined;
  Encoded& all = joined.encoded;
  std::vector<std::pair<size_t, size_t>> places;  // A part, and one of its ranges.
  for (size_t p = 0; p < parts.size(); ++p) {
    all.changed += parts[p].encoded.changed;
    for (size_t r = 0; r < parts[p].ranges.size(); ++r) places.emplace_back(p, r);
  }
  std::ranges::stable_sort(places, {}, [&](const auto& place) {
    const Range& range = parts[place.first].ranges[place.second];
    return std::pair(range.tensor, range.offset);
  });

  all.old_crcs.resize(schema.size());
  all.new_crcs.resize(schema.size());
  std::vector<size_t> next_segment(parts.size());
  for (const auto& [p, r] : places) {
    const Range& range = parts[p].ranges[r];
    const Encoded& own = parts[p].encoded;
    // Finished CRCs join as remainders do, since their inversions cancel.
    all.old_crcs[range.tensor] = crc::join(all.old_crcs[range.tensor], own.old_crcs[r], range.size);
    all.new_crcs[range.tensor] = crc::join(all.new_crcs[range.tensor], own.new_crcs[r], range.size);
    for (size_t& s = next_segment[p]; s < own.segments.size() && own.segments[s].range.tensor == r;
         ++s) {
      Segment& segment = all.segments.emplace_back(own.segments[s]);
      segment.range.tensor = range.tensor;
      segment.range.offset += range.offset;
      if (joined.runs.empty() || joined.runs.back().part != p) joined.runs.push_back({p, 0});
      joined.runs.back().size += segment.stored_size;
    }
  }
  for (size_t t = 0; t < schema.size(); ++t) {
    all.old_crcs[t] = all.old_crcs[ties[t]];
    all.new_crcs[t] = all.new_crcs[ties[t]];
  }
  return joined;
}

}  // namespace weightpulse
