#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "base/sink.h"
#include "base/spool.h"
#include "patch/index.h"

namespace weightpulse {

/// An encoded patch: a signature, the segments, then the index.
class Container {
 public:
  /// Reads and checks the index. `label` names the patch in errors, as in "patch 41->42".
  /// Throws CorruptData or UnsupportedFormat.
  Container(std::shared_ptr<const Blob> blob, std::string label);
  /// A copy of `whole` for the middle of a chain, sharing `like`'s list of tensors; see
  /// Index::like.
  Container(const Container& whole, std::shared_ptr<const Index> like);
  static bool has_signature(const Blob& blob);

  const Index& index() const { return index_; }
  const Blob& blob() const { return *blob_; }
  const std::string& label() const { return label_; }

  /// A segment's bytes, checked.
  ByteView read(const Segment& segment, Buffer<uint8_t>& scratch) const;
  void check_segments() const;
  /// Throws CorruptData that names this patch and the tensor.
  [[noreturn]] void corrupt(size_t tensor, std::string_view why) const;

 private:
  std::shared_ptr<const Blob> blob_;
  std::string label_;
  Index index_;
};

/// The size of the patch that has this index.
uint64_t encoded_size(const Index& index);

Patch open_patch(std::shared_ptr<const Blob> blob, std::string label);

/// A copy of `patch` for the middle of a chain, which shares `other`'s list of tensors if the two
/// lists are equal.
Patch share_schema(const Patch& patch, const Patch& other);

/// A patch is `write_header`, its segments, then `write_tail`.
void write_header(const Sink& sink);
void write_tail(const Index& index, const Sink& sink);

/// Writes segments in order, from threads that finish them in any order. No byte is copied while
/// other threads are kept waiting.
class SegmentWriter {
 public:
  explicit SegmentWriter(Sink sink) : sink_(std::move(sink)) {}

  /// Takes the result for the cell with this `number`; each number from 0 up must come once.
  /// A thread that has run far ahead waits here, which bounds memory.
  void add(size_t number, const Cell& cell, Coding coding, ByteView bytes);
  /// Returns the segments that were written, with `stored_at` left unset.
  std::vector<Segment> finish() { return std::move(segments_); }

 private:
  /// A segment that came before its turn, with a copy of its bytes.
  struct Early {
    Segment segment;
    Buffer<uint8_t> bytes;
    Sink::Copy copy = {};  ///< Set once the segment has its place.
  };
  Sink::Copy place(const Segment& segment, ByteView bytes);

  Sink sink_;
  std::mutex mutex_;
  std::condition_variable advanced_;
  std::map<size_t, Early> waiting_;
  std::deque<Early> placed_;  ///< Any thread may run their copies.
  SpareBuffers spare_;
  uint64_t early_bytes_ = 0;
  size_t next_ = 0;
  std::vector<Segment> segments_;
};

}  // namespace weightpulse
