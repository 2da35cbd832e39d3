#pragma once

#include <weightpulse/fleet.h>

#include <map>

namespace weightpulse {

inline constexpr Seconds kReportExpiry{30};
inline constexpr size_t kMaxWorkers = 5000;
inline constexpr size_t kMaxWorkerNameBytes = 100;
inline constexpr size_t kMaxWorkerErrorBytes = 300;
inline constexpr size_t kWorkerIdBytes = 8;
inline constexpr size_t kMaxRegistryBytes = 6 << 20;

struct Report {
  WorkerStatus worker;
  std::string stream;  ///< Empty if it holds no version.
  double made = 0;     ///< By the worker's clock, which orders its reports.
  double heard = 0;    ///< By our clock, which makes them expire.
  /// Tells apart the workers that have one name.
  std::string id = {};
  /// Of the version, as `reported_digest` gives it. An older worker or relay leaves it out.
  std::string digest = {};
  /// The worker has stopped, so another may take its name at once.
  bool has_ended = false;

  /// A report that takes the place of some that are missing. It holds no version, so every reader
  /// sees a worker that is behind.
  static Report placeholder(std::string_view name, std::string_view why);
  bool is_placeholder() const;
  /// Whether it is the placeholder for the workers that did not fit on a registry.
  bool is_overflow() const;
};

bool is_worker_name(std::string_view name);
/// As much of `message` as a report may hold.
std::string as_worker_error(std::string_view message);

/// The newest report of each worker, until it expires.
class WorkerRegistry {
 public:
  /// Returns whether it says more than that the worker is still there. A full registry keeps one
  /// placeholder for all the workers that do not fit.
  bool add(const Report& report);
  bool add(const WorkerRegistry& other);
  void expire();
  bool is_empty() const { return reports_.empty() && !overflow_; }
  /// The reports that have not expired.
  std::vector<Report> reports() const;

  /// All times are written as by a clock that is `lead` ahead of this machine's.
  Bytes encode(Seconds lead = {}) const;
  /// If it `was_just_sent`, the sender's clock may be wrong without harm. Otherwise a report that
  /// is dated ahead counts as heard just now. Throws CorruptData.
  static WorkerRegistry decode(ByteView bytes, bool was_just_sent);

 private:
  bool note_overflow(double heard);

  std::map<std::pair<std::string, std::string>, Report> reports_;  ///< By name and id.
  std::optional<Report> overflow_;
};

/// All the reports in a store, with a placeholder for each key that cannot be read. It `tidies`
/// away keys that hold only expired reports.
WorkerRegistry read_registry(Store& store, bool tidies = false);

}  // namespace weightpulse
