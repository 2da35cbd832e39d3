#pragma once

#include "patch/encode.h"

namespace weightpulse {

/// Finds the changes to some weights, and codes them. Comparing and coding can be done at different
/// times, so that a trainer on a GPU waits only for the comparison.
///
/// A GPU compares the cells whose old and new bytes it can both reach, and keeps a list of their
/// changes. The host compares the other cells, and codes each while the cell is still in cache.
class Diff {
 public:
  struct Options {
    Codec codec;
    Execution execution;
    bool keeps_edits = false;
    /// How many lanes of each cell changed last time, used to size the lists on a GPU. Comparing
    /// updates the counts. They are only a hint: the pointer may be null, and any values are safe.
    std::vector<uint32_t>* earlier_counts = nullptr;
  };

  /// `before` must outlive the Diff, and must not change until the coding has ended.
  Diff(const Source& before, Ties ties, Options options);

  /// Compares tensor `i` of `after` with `tensors[i]` of the old weights, or by default with tensor
  /// `i`. `after` is not needed once this returns. Throws Conflict if `after` changes meanwhile.
  void compare(const Source& after, std::span<const size_t> tensors = {});
  /// Whether a GPU has compared any cell.
  bool has_used_gpus() const { return has_used_gpus_; }
  /// The CRCs and the count of changes, once every tensor has been compared.
  Encoded summary() const;
  /// Writes the segments, once every tensor has been compared.
  Encoded encode(const Sink& sink) { return write_cells(sink, nullptr); }
  /// `compare` and `encode` in one pass, so that the host's segments need not be kept in between.
  Encoded compare_and_encode(const Source& after, const Sink& sink);
  /// Call after the coding, and only with Options::keeps_edits.
  Edits take_edits() { return std::move(edits_); }

 private:
  enum class Stage : uint8_t {
    kUnseen,
    kCounted,  ///< A GPU compared the cell, but had no room for its changes.
    kListed,   ///< The cell's changes are in `edits_.on_gpus`.
    kCopied,   ///< The cell's new bytes are in `edits_.edits`.
    kCoded,    ///< The cell's segment is in `coded_`, unless nothing changed.
  };
  struct Found {
    Stage stage = Stage::kUnseen;
    Coding coding = Coding::kDense;
    uint32_t changed = 0;
    Remainders remainders;
    uint64_t coded_at = 0;
    uint32_t coded_size = 0;
  };
  /// Cells of some new weights, and the number of each among the cells of the old weights.
  struct Given {
    const Source& source;
    std::vector<Cell> cells;
    std::vector<size_t> numbers;
  };
  class Worker;

  Given given(const Source& after, std::span<const size_t> tensors) const;
  void compare_on_gpus(const Given& after);
  uint32_t allot_room(const gpu::CompareTask& task, uint32_t wanted);
  std::vector<size_t> batch_starts(unsigned threads) const;
  Encoded write_cells(const Sink& sink, const Source* after);

  const Source& before_;
  const Ties ties_;
  const Options options_;
  Edits edits_;
  std::vector<Found> found_;  ///< For each of `edits_.cells`.
  uint64_t gpu_budget_;       ///< The bytes of GPU memory that lists may still take.
  bool has_used_gpus_ = false;
  std::mutex coded_mutex_;
  Spool coded_;
};

}  // namespace weightpulse
