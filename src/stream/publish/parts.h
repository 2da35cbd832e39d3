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

  void append(ByteView bytes);
  /// Ends the writing, and names the parts in order. No part is empty.
  const std::vector<ObjectRef>& finish();
  /// Returns once all the parts are in the store.
  void store();

 private:
  void close_part();
  void store_closed();

  const StreamContext& context_;
  const uint64_t number_;
  const bool is_early_;
  std::unique_ptr<Upload> open_;
  uint64_t room_ = 0;  ///< The bytes that still fit in `open_`.
  uint64_t written_ = 0;
  std::vector<ObjectRef> names_;

  std::mutex mutex_;  ///< Guards `closed_` and `is_finished_`.
  std::condition_variable changed_;
  std::vector<std::unique_ptr<Upload>> closed_;
  bool is_finished_ = false;
  std::optional<Task> sender_;
};

}  // namespace weightpulse
