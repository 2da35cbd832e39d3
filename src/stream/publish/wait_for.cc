// What a writer can learn of its workers.
#include "base/clock.h"
#include "base/text.h"
#include "group/collectives.h"
#include "stream/publish/writer.h"

namespace weightpulse {
namespace {

void write_worker(const WorkerStatus& worker, WireWriter& out) {
  out.sized(as_bytes(worker.name));
  out.varint(worker.sequence);
  out.varint(worker.lag);
  out.fixed(worker.time);
  out.fixed(worker.pause.count());
  out.sized(as_bytes(worker.error));
  out.fixed(worker.silence.count());
  out.varint(worker.bytes);
  out.fixed(worker.is_dead);
}

WorkerStatus read_worker(WireReader& in) {
  return {std::string(as_text(in.sized())),
          in.varint(),
          in.varint(),
          in.fixed<double>(),
          Seconds(in.fixed<double>()),
          std::string(as_text(in.sized())),
          Seconds(in.fixed<double>()),
          in.varint(),
          in.fixed<bool>()};
}

}  // namespace

std::vector<WorkerStatus> Writer::workers() {
  std::vector<WorkerStatus> workers;
  call([&] {
    run_with_keepalive(*group_, rank_count_, [&] {
      if (report_checker_) workers = report_checker_->workers();
    });
    const std::vector<Bytes> all = exchange_written(*group_, [&](WireWriter& out) {
      for (const WorkerStatus& worker : std::exchange(workers, {})) write_worker(worker, out);
    });
    for (WireReader in(all.front()); !in.rest().empty();) workers.push_back(read_worker(in));
  });
  return workers;
}

bool Writer::wait_for(uint64_t sequence, std::optional<uint64_t> workers, Seconds timeout) {
  enum class Verdict : uint8_t { kWaiting, kReached, kTimedOut };
  // Even with a timeout of 0, the reports are read once, unless the store is unavailable.
  constexpr Seconds kLastLook{2};
  const Clock::time_point deadline = deadline_after(timeout);
  std::atomic<Verdict> own = Verdict::kWaiting;
  const auto watch = [&] {
    const Seconds period(context_->store().is_local() ? 0.02 : 0.2);
    while (!report_checker_->have_reached(sequence, workers)) {
      if (Clock::now() >= deadline) return Verdict::kTimedOut;
      pause_for(std::min<Seconds>(period, deadline - Clock::now()));
    }
    return Verdict::kReached;
  };
  std::optional<Task> watcher;
  Verdict verdict = Verdict::kWaiting;
  while (verdict == Verdict::kWaiting) {
    // A lone writer waits outside `call`, so that another thread can publish meanwhile.
    if (watcher && rank_count_ == 1) watcher->wait(kGroupPoll);
    call([&] {
      if (sequence == 0) throw InvalidArgument("sequence numbers start at 1");
      if (!(timeout >= Seconds(0))) throw InvalidArgument("the timeout must be 0 s or more");
      if (workers > kMaxWorkers) {
        throw InvalidArgument(concat("cannot wait for ", *workers,
                                     " workers, since the limit on reports is ", kMaxWorkers));
      }
      if (report_checker_ && !watcher) watcher.emplace([&] { own = watch(); });
      if (watcher && rank_count_ > 1) watcher->wait(kGroupPoll);
      if (watcher && watcher->failure()) std::rethrow_exception(watcher->failure());
      throw_failed_upload();
      const bool is_late = Clock::now() - deadline > kLastLook;
      verdict = own == Verdict::kWaiting && is_late ? Verdict::kTimedOut : own.load();
      verdict = exchange_values(*group_, verdict).front();
    });
  }
  return verdict == Verdict::kReached;
}

}  // namespace weightpulse
