#include "codec/step_coding.h"

#include "base/text.h"

namespace weightpulse {
namespace {

using kernels::kClasses;
using kernels::kLowestTop;

/// The order with which to code a class's count: neighbouring classes have similar counts.
unsigned count_order(size_t previous_count) { return std::bit_width(previous_count / 2); }

bool is_dense(size_t changes, size_t lanes) { return changes > lanes / 2; }

}  // namespace

kernels::ClassIndex& StepCoder::index() {
  if (!index_) index_ = std::make_unique_for_overwrite<kernels::ClassIndex>();
  return *index_;
}

Remainders StepCoder::compare(ByteView before, CellView after, DType dtype, Changes& changes) {
  const unsigned width = traits(dtype).lane_bytes;
  const kernels::LaneKernels& lanes = kernels::active().lanes(width);
  rule_ = kernels::with_lane_type(width, [&](auto lane) {
    return kernels::choose_rule(before.size() / width, traits(dtype).exponent_bits, [&](size_t i) {
      return load<decltype(lane)>(&before[i * sizeof(lane)]);
    });
  });
  kernels::ClassCursors cursors = {};
  for (ClassLists& lists : classes_) {
    lists.ordinals.clear();
    lists.steps.clear();
  }
  return comparer_.run(
      before, after, width, changes,
      [&](kernels::Block block, const uint8_t* fresh, kernels::Found found) {
        for (size_t c = 0; c < kClasses; ++c) {
          cursors[c].ordinal = classes_[c].ordinals.room(block.lanes);
          cursors[c].step = classes_[c].steps.room(block.lanes);
        }
        const auto kernel = was_dense_ ? lanes.compare_dense : lanes.compare_by_class;
        const kernels::Scanned scanned = kernel(block, fresh, found, rule_, cursors, index());
        was_dense_ = is_dense(scanned.count, block.lanes);
        for (size_t c = 0; c < kClasses; ++c) {
          const auto added = static_cast<size_t>(cursors[c].ordinal - classes_[c].ordinals.end());
          classes_[c].ordinals.extend(added);
          classes_[c].steps.extend(added);
        }
        return scanned;
      });
}

void StepCoder::take(const Listed& listed, DType dtype) {
  rule_ = listed.rule;
  std::array<size_t, kClasses> counts = {};
  for (const uint32_t key : listed.keys) ++counts[key >> gpu::kClassShift];
  kernels::ClassCursors cursors = {};
  for (size_t c = 0; c < kClasses; ++c)
    cursors[c] = {classes_[c].ordinals.reset(counts[c]).data(),
                  classes_[c].steps.reset(counts[c]).data()};
  kernels::with_lane_type(traits(dtype).lane_bytes, [&](auto lane) {
    for (size_t i = 0; i < listed.keys.size(); ++i) {
      kernels::ClassCursor& cursor = cursors[listed.keys[i] >> gpu::kClassShift];
      *cursor.ordinal++ = listed.keys[i] % (1U << gpu::kClassShift);
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): the sign is meant to spread.
      *cursor.step++ = load<std::make_signed_t<decltype(lane)>>(&listed.values[i * sizeof(lane)]);
    }
  });
}

Listed StepCoder::list(WireReader& in, size_t size, DType dtype) {
  const size_t total = read_lists(in, size, dtype);
  const unsigned width = traits(dtype).lane_bytes;
  uint32_t* key = keys_.reset(total).data();
  uint8_t* value = values_.reset(total * width).data();
  kernels::with_lane_type(width, [&](auto lane) {
    for (uint32_t c = 0; c < kClasses; ++c) {
      const std::span<const int32_t> steps = classes_[c].steps;
      for (const uint32_t ordinal : std::span(classes_[c].ordinals).first(steps.size()))
        *key++ = c << gpu::kClassShift | ordinal;
      for (const int32_t step : steps)
        store(std::exchange(value, value + sizeof(lane)), static_cast<decltype(lane)>(step));
    }
  });
  return {rule_, keys_, values_};
}

void StepCoder::encode(WireWriter& out) {
  writer_.clear();
  size_t previous_count = 0;
  for (ClassLists& lists : classes_) {
    const size_t count = lists.ordinals.size();
    writer_.put_number(count, count_order(std::exchange(previous_count, count)));
    writer_.put_positions(lists.ordinals);
    const std::span<uint32_t> sizes = sizes_.reset(count);
    std::ranges::transform(lists.steps, sizes.begin(), [](int32_t step) {
      const auto bits = static_cast<uint32_t>(step);
      return (step < 0 ? -bits : bits) - 1;
    });
    writer_.put_list(sizes);
    writer_.put_signs(lists.steps);
  }
  out.fixed(rule_.top);
  writer_.finish(out);
}

size_t StepCoder::read_lists(WireReader& in, size_t size, DType dtype) {
  const size_t lanes = size / traits(dtype).lane_bytes;
  rule_ = {static_cast<uint8_t>(traits(dtype).exponent_bits), in.fixed<uint8_t>()};
  if (rule_.top < kLowestTop || rule_.top >> rule_.exponent_bits != 0) {
    throw CorruptData(concat("its exponent classes do not fit ", to_string(dtype)));
  }
  reader_.start(in);
  size_t previous_count = 0;
  size_t total = 0;
  for (ClassLists& lists : classes_) {
    const size_t count = reader_.get_number(count_order(previous_count));
    previous_count = count;
    total += count;
    if (total > lanes)
      throw CorruptData(concat(total, " changes do not fit in ", lanes, " elements"));
    const std::span<uint32_t> ordinals = lists.ordinals.reset(count + kernels::kStretch);
    reader_.get_positions(ordinals.first(count), lanes);
    std::ranges::fill(ordinals.subspan(count), kernels::kNoOrdinal);
    reader_.get_list(sizes_.reset(count));
    std::ranges::transform(sizes_, lists.steps.reset(count).begin(),
                           [](uint32_t less_one) { return static_cast<int32_t>(less_one + 1); });
    reader_.get_signs(lists.steps);
  }
  reader_.finish();
  return total;
}

Remainders StepCoder::decode(WireReader& in, ByteView before, DType dtype, Changes& changes) {
  const unsigned width = traits(dtype).lane_bytes;
  const size_t total = read_lists(in, before.size(), dtype);
  kernels::ClassCursors cursors = {};
  for (size_t c = 0; c < kClasses; ++c)
    cursors[c] = {classes_[c].ordinals.data(), classes_[c].steps.data(), 0};

  const kernels::LaneKernels& lanes = kernels::active().lanes(width);
  const Blocks blocks(before, width);
  const auto locate = is_dense(total, before.size() / width) ? lanes.locate_dense : lanes.locate;
  const auto refuse = [] { throw CorruptData("a change lies beyond the elements of its class"); };
  Remainders remainders;
  changes.reset(width);
  for (size_t b = 0; b < blocks.count(); ++b) {
    const kernels::Block block = blocks[b];
    const kernels::Found found = changes.open_block(block.lanes);
    const kernels::Scanned scanned = locate(block, found, rule_, cursors, index());
    if (scanned.count == kernels::kOutOfRange) refuse();
    changes.close_block(scanned.count);
    const uint64_t change = lanes.remainder_change(block, found, scanned.count);
    remainders.append(scanned.remainder, scanned.remainder ^ change, block.lanes * width);
  }
  for (const kernels::ClassCursor& cursor : cursors) {
    if (*cursor.ordinal != kernels::kNoOrdinal) refuse();
  }
  return remainders;
}

}  // namespace weightpulse
