#pragma once

#include <array>

#include "base/wire.h"
#include "codec/bits.h"

/// Lists of unsigned integers whose length both sides know, coded close to their entropy if they
/// are about geometric, as gaps between rare events are. The unary parts of all codes go to one
/// bit stream and the binary parts to another, so that decoding one never waits for the other.
namespace weightpulse {

/// A list that is mostly zeros is coded as two shorter lists, to this depth.
inline constexpr size_t kListDepth = 3;

class ListWriter {
 public:
  void clear();
  /// One number; `order` is about its expected number of binary digits, less one.
  void put_number(uint32_t value, unsigned order = 0);
  void put_list(std::span<const uint32_t> values) { put_list(values, 0); }
  /// Writes rising positions, as the list of gaps: how many positions are skipped before each.
  void put_positions(std::span<const uint32_t> positions);
  /// The sign bit of each value.
  void put_signs(std::span<const int32_t> values);
  /// Appends both streams.
  void finish(WireWriter& out) const;

 private:
  void put_list(std::span<const uint32_t> values, size_t depth);
  void put_runs(std::span<const uint32_t> values, unsigned& previous_mode);
  void put_run(std::span<const uint32_t> values, uint64_t sum, uint32_t all_bits,
               unsigned& previous_mode);

  BitWriter unary_;
  BitWriter binary_;
  Buffer<uint32_t> gaps_;
  std::array<unsigned, 2> previous_modes_ = {};
  std::array<std::array<Buffer<uint32_t>, 2>, kListDepth> parts_;
};

/// Reads what ListWriter wrote. Throws CorruptData on a malformed stream, but leaves checking the
/// values to the caller.
class ListReader {
 public:
  void start(WireReader& in);
  uint32_t get_number(unsigned order = 0);
  void get_list(std::span<uint32_t> values) { get_list(values, 0); }
  /// Unlike other values, positions are checked: they must rise, and be below `limit`.
  void get_positions(std::span<uint32_t> positions, uint64_t limit);
  /// Negates the values whose sign bit is set.
  void get_signs(std::span<int32_t> values);
  void finish();

 private:
  void get_list(std::span<uint32_t> values, size_t depth);
  void get_run(std::span<uint32_t> values, unsigned& previous_mode);
  void add_gamma_digits(std::span<uint32_t> widths, unsigned order);

  BitReader unary_;
  BitReader binary_;
  std::array<unsigned, 2> previous_modes_ = {};
  std::array<std::array<Buffer<uint32_t>, 2>, kListDepth> parts_;
};

}  // namespace weightpulse
