#pragma once

#include <weightpulse/fleet.h>

#include <map>

#include "stream/format/record.h"

namespace weightpulse {

inline constexpr Seconds kReportExpiry{30};
inline constexpr size_t kMaxWorkers = 5000;
inline constexpr size_t kMaxWorkerNameBytes = 100;
inline constexpr size_t kMaxWorkerErrorBytes = 300;
inline constexpr size_t kMaxBoardBytes = 6 << 20;

struct Report {
  WorkerStatus worker;
  std::string stream;  ///< Empty if it holds no version.
  double made = 0;     ///< By the worker's clock, which orders its reports.
  double heard = 0;    ///< By our clock, which makes them expire.
};

bool is_worker_name(std::string_view name);

/// The newest report of each worker, until it expires.
class Board {
 public:
  /// Returns whether it says more than that the worker is still there. A full board takes no new
  /// names.
  bool add(const Report& report);
  bool add(const Board& other);
  void expire();
  bool is_empty() const { return reports_.empty(); }

  Bytes encode() const;
  /// If it `was_just_sent`, the sender's clock may be wrong without harm. Throws CorruptData.
  static Board decode(ByteView bytes, bool was_just_sent);

  /// Those of the stream of `head`. With none, all of them, and lags count from the furthest.
  std::vector<WorkerStatus> workers(const Record* head) const;

 private:
  std::map<std::string, Report> reports_;
};

/// All the reports in a store, passing over any that are malformed. It `tidies` away keys that hold
/// none any more.
Board read_board(Store& store, bool tidies = false);

}  // namespace weightpulse
