#pragma once

#include "cuda/regions.h"

namespace weightpulse::gpu {

/// Takes a few blocks of a matrix at a time, each with a *team* of threads. The team finds the
/// block's bounds and then rounds its weights, which by then lie in the cache. A thread works on
/// *runs* of eight weights, whose packed codes fill whole bytes.
struct QuantizeKernel {
  using Bounds = kernels::Bounds;
  using Part = kernels::Part;

  struct Shared {
    QuantizeTask task;
    Bounds known[kThreads];
    Bounds partial[kThreads];
    kernels::Scale scales[kThreads];
  };
  static constexpr uint32_t kBlocksPerTask = 32;
  static constexpr uint32_t kBlocksPerProcessor = 4;
  static constexpr uint32_t kRun = 8;

  struct Run {
    uint32_t bits[kRun];  ///< As F32.
  };
  struct Block {
    uint32_t top;
    uint32_t bottom;  ///< At most `top` for a block that lies beyond the matrix.
    uint32_t column;  ///< Counted in blocks.
  };

  WEIGHTPULSE_DEVICE void operator()(QuantizeTask& given, uint32_t block, Shared& shared) const {
    each_thread([&](uint32_t me) {
      if (me == 0) shared.task = given;
    });
    const QuantizeTask& task = shared.task;
    const kernels::Matrix& matrix = task.matrix;
    const uint32_t team = team_size(task);
    const uint32_t together = kThreads / team;
    const uint32_t rows = matrix.end_of(task.part, task.to) - matrix.start_of(task.part, task.from);
    const uint32_t count =
        matrix.across() * (goes_down(task)
                               ? kernels::units_for(rows, kernels::kZeroRows) * kernels::kZeroRows
                               : kernels::units_for(rows, matrix.format.height));
    for (uint32_t first = block * together; first < count; first += kBlocksPerTask * together) {
      const uint32_t here = smaller(together, count - first);
      each_thread([&](uint32_t me) {
        if (me >= here) return;
        const Bounds* entry = entry_of(matrix, block_of(task, first + me));
        shared.known[me] = entry != nullptr ? *entry : kernels::kUnknown;
      });
      each_thread([&](uint32_t me) {
        if (me / team < here && shared.known[me / team].below == kernels::kUnknown.below)
          shared.partial[me] = bound(matrix, block_of(task, first + me / team), me % team, team);
      });
      each_thread([&](uint32_t me) {
        if (me < here && !settle(shared, block_of(task, first + me), me, team))
          given.is_unfit = true;
      });
      each_thread([&](uint32_t me) {
        if (me / team >= here) return;
        const Block own = block_of(task, first + me / team);
        if (task.part == Part::kCodes) round(task, own, shared.scales[me / team], me % team, team);
        if (goes_down(task) && me % kernels::kZeroRows == 0) pack(task, own, &shared.scales[me]);
      });
    }
  }

  /// Whether blocks are numbered down each band, so that a word of zero points has them together.
  static WEIGHTPULSE_DEVICE bool goes_down(const QuantizeTask& task) {
    return task.part == Part::kZeros && task.matrix.packs_zeros();
  }

  static WEIGHTPULSE_DEVICE uint32_t team_size(const QuantizeTask& task) {
    const uint64_t weights = uint64_t{task.matrix.format.height} * task.matrix.format.width;
    uint32_t team = 1;
    while (!goes_down(task) && team < kThreads && team * 4 * kRun < weights) team *= 2;
    return team;
  }

  static WEIGHTPULSE_DEVICE Block block_of(const QuantizeTask& task, uint32_t number) {
    const kernels::Matrix& matrix = task.matrix;
    const uint32_t down = goes_down(task) ? kernels::kZeroRows : 1;
    const uint32_t top =
        matrix.start_of(task.part, task.from) +
        (number / down / matrix.across() * down + number % down) * matrix.format.height;
    return {top, smaller(top + matrix.format.height, matrix.rows), number / down % matrix.across()};
  }

  static WEIGHTPULSE_DEVICE Bounds* entry_of(const kernels::Matrix& matrix, Block block) {
    if (matrix.known == nullptr || block.top >= block.bottom) return nullptr;
    return matrix.known + matrix.block_at(block.top) + block.column;
  }

  /// Calls `visit` with the row, column and length of each of one thread's runs in some rows of a
  /// block.
  template <typename Visit>
  static WEIGHTPULSE_DEVICE void each_run(const kernels::Matrix& matrix, Block block, uint32_t from,
                                          uint32_t to, uint32_t member, uint32_t team,
                                          const Visit& visit) {
    const uint32_t top = block.top > from ? block.top : from;
    const uint32_t bottom = smaller(block.bottom, to);
    const uint32_t left = block.column * matrix.format.width;
    const uint32_t width = smaller(matrix.format.width, matrix.columns - left);
    const uint32_t runs = kernels::units_for(width, kRun);
    for (uint32_t i = member; top + i / runs < bottom; i += team) {
      const uint32_t at = i % runs * kRun;
      visit(top + i / runs, left + at, smaller(kRun, width - at));
    }
  }

  /// Weights beyond `length` are zeros.
  static WEIGHTPULSE_DEVICE Run load(const kernels::Matrix& matrix, uint32_t row, uint32_t column,
                                     uint32_t length) {
    const uint32_t size = kernels::bytes_of(matrix.given);
    const bool is_by_rows = matrix.column_stride == 0;
    const size_t step = is_by_rows ? size : size_t{matrix.column_stride} * size;
    const uint8_t* from = matrix.data + column * step +
                          size_t{row - matrix.first} * (is_by_rows ? matrix.columns : 1) * size;
    Run run = {};
    if (is_by_rows && length == kRun && is_aligned(from, kChunkBytes)) {
      const Chunk low = load_global(as<Chunk>(from));
      const Chunk high = size == 4 ? load_global(as<Chunk>(from) + 1) : low;
      WEIGHTPULSE_UNROLL
      for (uint32_t i = 0; i < kRun; ++i)
        run.bits[i] = size == 4 ? (i < 4 ? low : high).words[i % 4] : low.lane<uint16_t>(i);
    } else {
      WEIGHTPULSE_UNROLL
      for (uint32_t i = 0; i < kRun; ++i) {
        if (i < length)
          run.bits[i] = size == 4 ? get<uint32_t>(from + i * step) : get<uint16_t>(from + i * step);
      }
    }
    WEIGHTPULSE_UNROLL
    for (uint32_t& bits : run.bits) {
      bits = kernels::widened(bits, matrix.given);
      if (matrix.given != matrix.format.weights)
        bits = kernels::bits_of(kernels::rounded(kernels::float_of(bits), matrix.format.weights));
    }
    return run;
  }

  static WEIGHTPULSE_DEVICE Bounds bound(const kernels::Matrix& matrix, Block block,
                                         uint32_t member, uint32_t team) {
    Bounds bounds;
    each_run(matrix, block, matrix.first, matrix.end, member, team,
             [&](uint32_t row, uint32_t column, uint32_t length) {
               const Run run = load(matrix, row, column, length);
               WEIGHTPULSE_UNROLL
               for (const uint32_t bits : run.bits) bounds.add_weight(bits);
             });
    return bounds;
  }

  /// Writes the low `count` bytes of `bytes` into a row of the part, as far as the task wants them.
  static WEIGHTPULSE_DEVICE void put(const QuantizeTask& task, uint32_t row, uint32_t offset,
                                     uint64_t bytes, uint32_t count) {
    const int64_t at = task.shift + int64_t{row} * task.matrix.row_bytes(task.part) + offset;
    if (count == 8 && at >= 0 && at + 8 <= task.size) return set(task.out + at, bytes);
    for (int64_t i = 0; i < count; ++i) {
      if (at + i >= 0 && at + i < task.size) task.out[at + i] = bytes >> (8 * i);
    }
  }

  /// Works out the scale of block `slot`, and writes it if that is the task. Returns whether the
  /// block can be quantised.
  static WEIGHTPULSE_DEVICE bool settle(Shared& shared, Block block, uint32_t slot, uint32_t team) {
    const QuantizeTask& task = shared.task;
    const kernels::Format& format = task.matrix.format;
    Bounds bounds = shared.known[slot];
    if (bounds.below == kernels::kUnknown.below) {
      bounds = {};
      for (uint32_t i = 0; i < team; ++i) bounds.add(shared.partial[slot * team + i]);
      if (Bounds* entry = entry_of(task.matrix, block)) *entry = bounds;
    }
    const kernels::Scale scale = shared.scales[slot] = kernels::scale_of(bounds, format);
    const uint32_t row = block.top / format.height;
    const uint32_t size = task.matrix.row_bytes(task.part) / task.matrix.across();
    if (task.part == Part::kBounds) {
      put(task, row, block.column * size, uint64_t{bounds.above} << 32 | bounds.below, size);
      return true;
    }
    if (task.part == Part::kScales) put(task, row, block.column * size, scale.stored, size);
    if (task.part == Part::kZeros && !goes_down(task))
      put(task, row, block.column, kernels::integer_code(scale.zero, format), 1);
    return kernels::is_finite(scale.divisor);
  }

  static WEIGHTPULSE_DEVICE void round(const QuantizeTask& task, Block block, kernels::Scale scale,
                                       uint32_t member, uint32_t team) {
    const kernels::Matrix& matrix = task.matrix;
    const kernels::Format format = matrix.format;
    const uint32_t bits = format.is_packed ? format.bits : 8;
    each_run(
        matrix, block, task.from, task.to, member, team,
        [&](uint32_t row, uint32_t column, uint32_t length) {
          const Run run = load(matrix, row, column, length);
          uint64_t codes = 0;
          WEIGHTPULSE_UNROLL
          for (uint32_t i = 0; i < kRun; ++i) {
            const uint64_t code = kernels::code_of(kernels::float_of(run.bits[i]), scale, format);
            if (i < length) codes |= code << (8 * i);
          }
          const uint32_t at = uint64_t{column} * bits / 8;
          const uint32_t size = column + length == matrix.columns
                                    ? matrix.row_bytes(Part::kCodes) - at
                                    : length * bits / 8;
          put(task, row, at, bits == 8 ? codes : kernels::packed(codes, bits), smaller(size, 8));
          // The zeros that pad a row to whole words may reach beyond its last eight bytes.
          if (size > 8) put(task, row, at + 8, 0, size - 8);
        });
  }

  static WEIGHTPULSE_DEVICE void pack(const QuantizeTask& task, Block block,
                                      const kernels::Scale* scales) {
    const kernels::Matrix& matrix = task.matrix;
    const uint32_t rows = smaller(kernels::kZeroRows, matrix.rows - block.top);
    for (uint32_t i = 0; i < matrix.rows_of(Part::kZeros, rows); ++i) {
      put(task, matrix.rows_of(Part::kZeros, block.top) + i, 4 * block.column,
          kernels::zero_word(scales, 1, rows, i, matrix.format), 4);
    }
  }
};

}  // namespace weightpulse::gpu
