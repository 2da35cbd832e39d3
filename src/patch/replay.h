#pragma once

#include "patch/container.h"
#include "patch/gpu_replay.h"

namespace weightpulse {

/// Thrown for weights that are not a patch's base. `finding` is the message without its advice.
struct WrongBase : BaseMismatch {
  explicit WrongBase(const std::string& text)
      : BaseMismatch(text +
                     "; start from the right checkpoint, or sync from a stream to repair them"),
        finding(text) {}
  std::string finding;
};

/// Consecutive patches with one schema. Only the first may be an anchor.
class Chain {
 public:
  /// Drops whatever precedes the last anchor. Throws BaseMismatch if a patch's base is not the
  /// previous patch's target.
  explicit Chain(std::span<const Patch> patches);

  const std::vector<Patch>& patches() const { return patches_; }
  const Index& first() const { return patches_.front().container().index(); }
  const Index& last() const { return patches_.back().container().index(); }
  std::string label() const;
  /// The ties that hold in every patch, and also in `base` unless the chain starts with an anchor.
  Ties ties(const Source* base) const;
  /// Whether some patch has a segment in a cell.
  bool touches(const Cell& cell) const;
  /// Whether some patch has all of a cell's bytes, so that the cell's old bytes do not matter.
  bool replaces(const Cell& cell) const;

 private:
  std::vector<Patch> patches_;
};

/// Applies a chain to one cell at a time, so that each cell is read from memory once however long
/// the chain is. One instance for each thread; a result lasts until the next call.
class CellReplayer {
 public:
  struct Result {
    ByteView bytes;  ///< The cell's new bytes, once any `changes` are written.
    /// Set, and left unwritten, if a single sparse segment covers the whole cell.
    const Changes* changes = nullptr;
    Remainders remainders;
    bool touched = false;     ///< Some patch has a segment in the cell.
    bool from_patch = false;  ///< The result does not depend on the old bytes.
  };

  explicit CellReplayer(const Chain& chain) : chain_(&chain) {}
  /// Goes on with another chain, and the same scratch memory.
  void follow(const Chain& chain) { chain_ = &chain; }

  /// `old` is empty if the chain starts with an anchor. `cell` may be only part of a cell, provided
  /// that no segment reaches beyond that part.
  Result run(const Cell& cell, ByteView old);
  /// The new bytes of `result`, with its changes written.
  ByteView bytes_of(const Result& result);
  /// The new bytes of `result` as an edit of `old`.
  Edit edit_of(const Result& result, ByteView old, DType dtype);
  /// Writes a cell whose result was `from_patch`.
  void rebuild(const Cell& cell, MutableByteView out);

 private:
  struct Step {
    const Container* patch;
    const Segment* segment;
  };
  bool collect_steps(const Cell& cell);
  Remainders decode(const Step& step, ByteView before, MutableByteView dense_out);
  std::optional<Remainders> apply_steps(const Cell& cell, MutableByteView bytes);

  const Chain* chain_;
  std::vector<Step> steps_;
  SegmentCoder coder_;
  Buffer<uint8_t> stored_;
  Buffer<uint8_t> bytes_;
};

/// The weights that result from applying a chain to `base`. `base` must outlive this source, and
/// may be null if the chain starts with an anchor. Read whole cells only. Only `prove` verifies;
/// other readers must check the digest themselves.
class PatchedSource final : public Source {
 public:
  PatchedSource(const Source* base, std::span<const Patch> patches);
  std::unique_ptr<Reader> reader() const override;

  /// Whether no patch touches the cell, so that its bytes are those of the base.
  bool keeps(const Cell& cell) const;

  /// Reads everything as `scan` does, and throws unless both base and target are the chain's.
  Digest prove(const Execution& execution, std::string_view stage,
               const std::function<void(const Cell&, ByteView)>& visit = {}) const;

 private:
  class PatchedReader;
  const Source* base_;
  Chain chain_;
};

using CellVisitor = std::function<void(size_t number, ByteView old,
                                       const CellReplayer::Result& result, CellReplayer& replayer)>;

/// Takes `cells_of(schema, ties)` through `chain`, shows each result to `visit`, and then proves
/// the base and target digests from the bytes that were read. Throws BaseMismatch or CorruptData.
/// Any `on_gpus` runs first, and `visit` does not see the cells that GPUs have replayed.
void replay_and_prove(const Chain& chain, const Source* base, const Ties& ties,
                      const Execution& execution, std::string_view stage, const CellVisitor& visit,
                      const std::function<const GpuReplay&()>& on_gpus = {});

}  // namespace weightpulse
