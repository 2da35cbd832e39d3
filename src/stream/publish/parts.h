#pragma once

#include "base/task.h"
#include "stream/format/key_names.h"
#include "stream/format/objects.h"

namespace weightpulse {

/// The objects that hold one rank's segments.
class Parts {
 public:
  /// The first part that is stored early has this many bytes.
  static constexpr uint64_t kFirstBytes = 2 * (key_names::kChunkBytes - kTagBytes);

  /// The parts belong to version `number`. With `is_early`, the bytes are cut into several parts,
  /// and a thread stores each part while the next is written. Otherwise there is one part.
  Parts(const StreamContext& context, uint64_t number, bool is_early)
      : context_(context), number_(number), is_early_(is_early) {}

  Sink sink();
  /// Ends the writing, once all the sink's copies have run, and names the parts in order. No part
  /// is empty.
  const std::vector<ObjectRef>& finish();
  /// Returns once all the parts are in the store.
  void store();

 private:
  struct Open {
    std::unique_ptr<Upload> upload;
    size_t index = 0;
    std::atomic<uint64_t> missing = 0;  ///< The bytes that have yet to be copied until it is full.
  };

  Open& open_part();
  void close(Open& part);
  void store_closed();

  const StreamContext& context_;
  const uint64_t number_;
  const bool is_early_;
  std::deque<Open> parts_;
  uint64_t room_ = 0;  ///< The bytes that still fit in the last part.
  uint64_t written_ = 0;

  std::mutex mutex_;  ///< Guards the members below.
  std::vector<ObjectRef> names_;
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Upload>> closed_;
  bool is_finished_ = false;
  std::optional<Task> sender_;
};

}  // namespace weightpulse
