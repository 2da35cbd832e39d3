#pragma once

#include <weightpulse/patch.h>

#include "codec/sparse_coding.h"
#include "codec/step_coding.h"

namespace weightpulse {

/// How one segment is stored. The values are part of the format.
enum class Coding : uint8_t {
  kDense = 0,        ///< Every lane.
  kNewBits = 1,      ///< Positions and new bits.
  kDifferences = 2,  ///< Positions and differences of bytes.
  kSteps = 3,        ///< Ordinals and steps by exponent class.
};

Coding sparse_coding(DType dtype, Codec codec);
unsigned lane_width(DType dtype, Coding coding);
/// Whether to try kDense for a range of `size` bytes whose changes were coded in `coded` bytes.
inline bool might_be_denser(size_t coded, size_t size) { return coded > size / 2; }

struct EncodedSegment {
  Coding coding = Coding::kDense;
  ByteView bytes = {};   ///< Empty if nothing changed.
  uint64_t changed = 0;  ///< The number of changed elements.
  Remainders remainders = {};
};

/// Chooses and runs the coding of one range of a tensor. It keeps scratch memory, so it belongs
/// to one thread, and its results last until its next call.
class SegmentCoder {
 public:
  EncodedSegment encode(ByteView before, CellView after, DType dtype, Codec codec);
  /// As `encode` with the absolute codec. Call straight after an `encode` of the same bytes.
  EncodedSegment encode_again(ByteView before, CellView after, DType dtype);
  /// Codes the changes that a GPU listed. Sets only `coding`, which is never kDense, and `bytes`.
  EncodedSegment encode_listed(const Listed& listed, Coding coding, DType dtype);
  EncodedSegment encode_dense(ByteView bytes, DType dtype);

  /// Decodes any coding but kDense into `changes()`.
  Remainders decode(Coding coding, ByteView segment, ByteView before, DType dtype);
  /// Decodes into keys and values for a GPU, which finds the lanes. The range has `size` bytes.
  Listed list(Coding coding, ByteView segment, size_t size, DType dtype);
  void decode_dense(ByteView segment, DType dtype, MutableByteView out);

  /// Lists where `after` differs from `before` in `changes()`.
  Remainders compare(ByteView before, CellView after, unsigned width);
  const Changes& changes() const { return changes_; }

 private:
  /// Codes `changes_`.
  EncodedSegment code(Coding coding, ByteView before, DType dtype);
  uint64_t count_changed_elements(ByteView before, DType dtype);

  Changes changes_;
  Comparer comparer_;
  StepCoder steps_;
  SparseCoder sparse_;
  PlaneCoder planes_;
  Buffer<uint8_t> sparse_bytes_;
  Buffer<uint8_t> dense_bytes_;
  Buffer<uint8_t> patched_;
  Buffer<uint32_t> positions_;
};

}  // namespace weightpulse
