#pragma once

#include <weightpulse/fleet.h>

#include <map>

namespace weightpulse {

/// A worker that is silent for longer than this is dead.
inline constexpr Seconds kLongestSilence{30};
inline constexpr Seconds kReportExpiry = std::chrono::hours(24);
inline constexpr size_t kMaxWorkers = 5000;
inline constexpr size_t kMaxWorkerNameBytes = 100;
inline constexpr size_t kMaxWorkerErrorBytes = 300;
inline constexpr size_t kWorkerIdBytes = 8;
inline constexpr size_t kMaxRegistryBytes = 6 << 20;

struct Report {
  WorkerStatus worker;
  std::string stream;  ///< Empty if the worker holds no version.
  /// When the report was made, by the worker's clock. Orders that worker's reports.
  double made = 0;
  double heard = 0;  ///< When the report was heard, by the local clock. Decides when it expires.
  /// Tells apart the workers that have one name.
  std::string id = {};
  /// The version's digest, as `reported_digest` gives it. An older worker or relay leaves it out.
  std::string digest = {};
  /// The worker has stopped, so another may take its name at once.
  bool has_ended = false;
  /// `forget` has written this report in the place of a dead worker's.
  bool is_forgotten = false;

  /// A report that stands in for missing reports. It holds no version, so every reader sees a
  /// worker that is behind.
  static Report placeholder(std::string_view name, std::string_view why);
  bool is_placeholder() const;
  /// Whether this report is the placeholder for the workers that did not fit in a registry.
  bool is_overflow() const;
  bool is_silent() const;
  bool is_dead() const { return has_ended || is_silent(); }
  bool is_later_than(const Report& other) const;
};

bool is_worker_name(std::string_view name);
/// As much of `message` as a report may hold.
std::string as_worker_error(std::string_view message);

/// The newest report of each worker, until it expires or is outdated.
class WorkerRegistry {
 public:
  /// Returns whether `report` says more than that the worker is still there. A full registry drops
  /// a silent worker, or else keeps one placeholder for all the workers that do not fit.
  bool add(const Report& report);
  bool add(const WorkerRegistry& other);
  void expire();
  bool is_empty() const { return reports_.empty() && !overflow_; }
  /// Whether `report` is silent, and a later report has its name, as after a restart.
  bool outdates(const Report& report) const;
  /// The reports that are neither expired nor outdated.
  std::vector<Report> reports() const;

  /// The times for expiry are written as if the local clock were `lead` ahead.
  Bytes encode(Seconds lead = {}) const;
  /// With `was_just_sent`, times are shifted to the local clock, so the sender's may be wrong.
  /// Otherwise a report that is dated ahead counts as heard just now. Throws CorruptData.
  static WorkerRegistry decode(ByteView bytes, bool was_just_sent);

 private:
  bool note_overflow(double heard);
  bool drop_a_silent_report();

  std::map<std::pair<std::string, std::string>, Report> reports_;  ///< By name and id.
  std::optional<Report> overflow_;
};

/// All the reports in a store, with a placeholder for each key that cannot be read. With `tidies`,
/// deletes the keys that hold only expired or outdated reports.
WorkerRegistry read_registry(Store& store, bool tidies = false);

}  // namespace weightpulse
