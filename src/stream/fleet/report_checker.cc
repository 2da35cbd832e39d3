#include "stream/fleet/report_checker.h"

#include "base/text.h"
#include "stream/format/key_names.h"
#include "stream/log/commit_log.h"

namespace weightpulse {

void ReportChecker::note_commit(const Record& record) {
  // The digests of older versions are read from the store.
  constexpr size_t kMaxDigests = 1024;
  const std::scoped_lock lock(mutex_);
  last_ = record;
  digests_[record.version.sequence] = record.version.digest;
  if (digests_.size() > kMaxDigests) digests_.erase(digests_.begin());
}

std::optional<Record> ReportChecker::last_commit() const {
  const std::scoped_lock lock(mutex_);
  return last_;
}

std::optional<Record> ReportChecker::stored_head() const {
  const std::optional<Bytes> sealed = get_sealed(context_, key_names::kHead);
  return sealed ? std::optional(open_head(context_, *sealed)) : std::nullopt;
}

Record ReportChecker::newest_of(const Record& last, const std::optional<Record>& head) const {
  return head && head->writer == writer_ && head->version.sequence > last.version.sequence ? *head
                                                                                           : last;
}

std::vector<Standing> ReportChecker::judge(const std::vector<Report>& reports, const Record& newest,
                                           uint64_t first) const {
  std::map<uint64_t, Digest> named;
  {
    const std::scoped_lock lock(mutex_);
    for (const Report& report : reports) {
      if (const auto own = digests_.find(report.worker.sequence); own != digests_.end())
        named.insert(*own);
    }
  }
  Lineage lineage(context_.keyring(), newest);
  for (const auto& [sequence, digest] : named)
    lineage.digests[sequence] = reported_digest(context_.keyring(), digest);
  lineage.read_digests(context_, reports, first, lineage.newest);
  return judge_reports(reports, &lineage);
}

void ReportChecker::check_stream_is_own(const std::optional<Record>& last,
                                        const std::optional<Record>& head) const {
  const bool is_set_back = last && (!head || head->version.sequence < last->version.sequence);
  // A late write can set the head back too, but unlike a wipe it leaves the newer records in place.
  const bool has_lost_versions =
      is_set_back && highest_listed(context_, key_names::kVersions) < last->version.sequence;
  if (has_lost_versions || (last && head && head->stream != last->stream)) throw_wiped(context_);
  if (is_set_back || !head) return;
  if (head->writer != writer_ && (!last || head->hash != last->hash)) throw_beaten(context_, *head);
}

std::vector<WorkerStatus> ReportChecker::workers() {
  const std::vector<Report> reports = read_registry(context_.store(), true).reports();
  const std::optional<Record> head = stored_head();
  const std::optional<Record> last = last_commit();
  if (last) return workers_of(judge(reports, newest_of(*last, head), 1));
  return head ? workers_of(judge(reports, *head, 1)) : std::vector<WorkerStatus>();
}

bool ReportChecker::have_reached(uint64_t sequence, std::optional<uint64_t> count) {
  const std::vector<Report> reports = read_registry(context_.store(), true).reports();
  const std::optional<Record> last = last_commit();
  const std::optional<Record> head = stored_head();
  check_stream_is_own(last, head);
  // Until the commit is confirmed, `sequence` may belong to an earlier step that seemed to fail.
  if (!last || last->version.sequence < sequence) return false;

  const std::vector<Standing> standings = judge(reports, newest_of(*last, head), sequence);
  const auto is_current = [&](const Standing& each) { return each.proved >= sequence; };
  const auto counts = [&](const Standing& each) {
    return is_current(each) && !each.worker.is_dead;
  };
  const auto current = static_cast<uint64_t>(std::ranges::count_if(standings, counts));
  const bool is_enough =
      count ? current >= *count : current != 0 && std::ranges::all_of(standings, is_current);
  // A worker that did not fit in a full registry may share its name with a worker that did.
  const bool has_all = std::ranges::none_of(reports, &Report::is_overflow);
  if (has_all && is_enough) return true;

  const auto doubted = std::ranges::find_if(
      standings, [&](const Standing& each) { return !counts(each) && !each.doubt.empty(); });
  if (doubted != standings.end()) {
    doubts_.report(
        concat("wait_for does not count ", quote(doubted->worker.name), ": ", doubted->doubt),
        doubted->doubt);
  }
  return false;
}

}  // namespace weightpulse
