#pragma once

#include <weightpulse/bytes.h>

#include <memory>

#include "kernels/lanes.h"

/// The seam between the library and a plug-in that runs the passes over weights on a GPU.
/// Entropy coding stays on this side of it.
namespace weightpulse::gpu {

using Stream = void*;

/// The most that one call copies, and the most bytes of weights that one pass takes.
inline constexpr size_t kStagingBytes = 16 << 20;
inline constexpr size_t kBatchBytes = 128 << 20;

/// Bytes of strided rows, counted as if those lay end to end. Every length here is in bytes.
struct Region {
  uint8_t* data;
  uint64_t row_stride;
  uint64_t column_stride;
  uint32_t element;
  uint32_t row;
  uint32_t skip;  ///< Where it starts within the rows.
  uint32_t size;
  /// In their tensor, rows start this far apart, and span `extent`: a cell at most. Remainders are
  /// of that span, with zeros wherever the region is not.
  uint32_t pitch;
  uint32_t extent;
  bool is_dense;  ///< In memory.
};

/// How a change is told: as a key of 32 bits, and a value as wide as a lane.
enum class Listing : uint8_t {
  kNewBits,      ///< Its position, and its bits. Both lanes of a 64-bit element are listed.
  kDifferences,  ///< Its position, and new minus old.
  kSteps,        ///< Its class and ordinal, and its step.
};
inline constexpr unsigned kClassShift = 28;

enum class Narrowing : uint8_t { kNone, kToBf16, kToF16 };

enum class Outcome : uint8_t {
  kDone,
  kTooDense,  ///< More than `most_listed` lanes differ, so none is listed.
  kUnsound,   ///< A change has no lane, or the weights changed during the pass.
};

/// Beyond this many changes to so many lanes, it costs less to take them all to the host.
constexpr size_t most_listed(size_t lanes) {
  return lanes < 8192 ? lanes / 2 : lanes < 32768 ? 4096 : lanes / 8;
}

/// The work on one region, and what came of it.
struct Task {
  Region held;
  const uint8_t* fresh = nullptr;  ///< Dense. It is F32 unless `narrowing` is kNone.
  /// These two are for the caller, who adds tasks in rising order of `number`.
  size_t number = 0;
  size_t part = 0;
  Narrowing narrowing = Narrowing::kNone;
  Listing listing = Listing::kNewBits;
  uint8_t width = 1;         ///< Of a lane.
  uint8_t element_bits = 8;  ///< A power of two.
  kernels::ClassRule rule = {};
  bool is_pinned = false;  ///< `held` is dense, and lies in the host's pinned memory.
  bool is_written = true;  ///< By `scatter`.

  Outcome outcome = Outcome::kDone;
  uint32_t count = 0;    ///< Of listed lanes.
  uint32_t changed = 0;  ///< Elements.
  uint64_t before = 0;   ///< CRC remainders.
  uint64_t after = 0;

  // Its place in a batch.
  uint32_t first_word = 0;
  uint32_t first_change = 0;
  uint32_t first_value = 0;
};

/// A task and its changes, on the host.
struct Item {
  Task task;
  std::vector<uint32_t> keys = {};
  Bytes values = {};
};

/// The positions and new bits of a batch's changes, which stay on the GPU until they are written.
struct Kept {
  std::shared_ptr<uint8_t> memory;  ///< It starts with a copy of `tasks`.
  std::vector<Task> tasks;
  uint32_t count = 0;
  uint32_t* positions = nullptr;
  uint8_t* values = nullptr;
};

/// One GPU. Threads may share it. Each call has ended on its stream when it returns, and throws
/// IoError. A pass takes as many items as its fixed buffers hold, and returns how many that was.
class Backend {
 public:
  virtual std::string name() const = 0;
  /// A stream that waits for no other.
  virtual Stream own_stream() const = 0;
  virtual std::shared_ptr<uint8_t> allocate(size_t size, bool is_pinned) = 0;
  virtual void wait(Stream stream) = 0;

  virtual void read(Stream stream, const Region& from, uint8_t* out) = 0;
  virtual void write(Stream stream, const Region& to, const uint8_t* bytes) = 0;
  /// As Device::scatter.
  virtual void put(Stream stream, uint8_t* data, unsigned width, std::span<const int64_t> positions,
                   ByteView values) = 0;

  /// Copies `fresh` over `held`.
  virtual size_t fill(Stream stream, std::span<Item> items) = 0;
  /// Chooses each `rule`, and lists where `fresh` differs from `held`, in rising order of position.
  /// It hashes `fresh`, and derives `before` from the changes that it listed.
  virtual size_t compare(Stream stream, std::span<Item> items, Kept* kept) = 0;
  /// The reverse: finds the listed changes, hashes `held`, and derives `after`. With no changes,
  /// that is just a hash, and it is of `fresh` if there is that.
  virtual size_t locate(Stream stream, std::span<Item> items, Kept* kept) = 0;
  /// Allocates nothing. With `swap` it keeps the old bits, so that a second call undoes the first.
  virtual void scatter(Stream stream, std::span<const Kept> all, bool swap) = 0;

 protected:
  ~Backend() = default;
};

/// What a plug-in exports. Its name changes with every change to this file.
struct Plugin {
  /// Throws NotFound, saying why, in place of returning 0.
  int (*count)();
  /// The result is never freed, since CUDA may shut down before the library does. When the GPU is
  /// full, it calls `make_room` and tries once more.
  Backend* (*open)(int index, void (*make_room)());
};
inline constexpr const char* kPluginSymbol = "weightpulse_plugin_1";

}  // namespace weightpulse::gpu
