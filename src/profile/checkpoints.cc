#include <deque>

#include "base/text.h"
#include "checkpoint/gguf_model.h"
#include "profile/series.h"
#include "profile/tally.h"
#include "quantize/quantizer.h"

namespace weightpulse {

Profile profile(std::vector<fs::path> checkpoints, const ProfileOptions& options) {
  check_profile_options(options);
  if (checkpoints.size() < 2)
    throw InvalidArgument("a profile needs at least two checkpoints, or a stream");
  std::ranges::stable_sort(checkpoints, natural_less, [](const fs::path& path) {
    return fs::absolute(path).lexically_normal().string();
  });
  std::deque<CheckpointFiles> files;
  std::deque<CastSource> casts;
  std::vector<Share> shares;
  std::optional<Quantizer> quantizer;
  if (options.quantize)
    quantizer.emplace(*options.quantize, options.cast, nullptr, options.execution);
  Series series;
  for (const fs::path& path : checkpoints) {
    casts.emplace_back(files.emplace_back(local_path(path)), options.cast);
    files.back().check_whole();
    refuse_gguf_cast(files.back().schema(), options.cast);
    shares.push_back(quantizer ? quantizer->quantize(Share(files.back())) : Share(casts.back()));
    check_same_schema(shares.front().wholes(), concat(checkpoints.front()), shares.back().wholes(),
                      concat(path));
    series.labels.push_back(files.back().path());
  }
  series.schema = shares.front().wholes();
  if (quantizer) quantizer->check_step(series.schema);
  series.ties = no_ties(series.schema.size());
  series.reader = [&]() -> Series::Reader {
    return [&, scratch = std::make_shared<std::array<Buffer<uint8_t>, 3>>()](
               size_t step, const Cell& cell, ByteView /*before*/) {
      const MutableByteView bytes = (*scratch)[step % 2].reset(cell.size);
      const DType dtype = series.schema[cell.tensor].dtype;
      if (quantizer) {
        std::ranges::copy(shares[step].source().reader()->read(cell), bytes.begin());
      } else if (files[step].schema()[cell.tensor].dtype == dtype) {
        files[step].read(cell.tensor, cell.offset, bytes);
      } else {
        const MutableByteView wide = scratch->back().reset(2 * cell.size);
        files[step].read(cell.tensor, 2 * cell.offset, wide);
        cast_kernel(dtype)(wide.data(), cell.size / 2, bytes.data());
      }
      return ByteView(bytes);
    };
  };
  return profile_series(series, options);
}

}  // namespace weightpulse
