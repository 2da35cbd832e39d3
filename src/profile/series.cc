#include "profile/series.h"

#include <deque>

#include "base/interrupt.h"
#include "profile/tally.h"

namespace weightpulse {

Profile profile_series(const Series& series, const ProfileOptions& options) {
  Tally tally(series.schema, series.ties, options, series.labels.front());
  const std::vector<Cell>& cells = tally.cells();
  std::deque<StepTally> steps;
  for (size_t step = 1; step < series.labels.size(); ++step)
    steps.emplace_back(series.schema, cells, std::min<size_t>(step, options.max_gap));

  for_each_cell(cells, options.execution, "profiling", [&] {
    return [&, read = series.reader(), meter = CellMeter(),
            flips = std::vector<Buffer<uint8_t>>(options.max_gap)](size_t i) mutable {
      const DType dtype = series.schema[cells[i].tensor].dtype;
      ByteView before = read(0, cells[i], {});
      tally.add_start(cells[i], meter.count_exponents(before, dtype));
      std::vector<ByteView> earlier;
      for (size_t step = 1; step <= steps.size(); ++step) {
        check_interrupt();
        const ByteView after = read(step, cells[i], before);
        Buffer<uint8_t>& own = flips[step % flips.size()];
        steps[step - 1].add(
            i, meter.measure(before, {after.data(), after.size()}, dtype, earlier, own));
        earlier.insert(earlier.begin(), own);
        earlier.resize(std::min(earlier.size(), flips.size() - 1));
        before = after;
      }
    };
  });

  for (size_t step = 1; step <= steps.size(); ++step) {
    const Digest digest = tally.add(steps[step - 1], series.labels[step]);
    if (series.check) series.check(step, digest);
  }
  return tally.finish();
}

}  // namespace weightpulse
