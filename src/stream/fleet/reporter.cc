#include "stream/fleet/reporter.h"

#include <fstream>
#include <utility>

#include "base/clock.h"
#include "base/crypto.h"
#include "base/text.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

constexpr HeartbeatSender::Pace kWorkerPace = {Seconds(0.02), Seconds(10)};

/// An id starts with a counter, so that a simulated run always lists its reports in one order.
std::string new_worker_id() {
  static std::atomic<uint8_t> count = 0;
  Bytes id = random_bytes(kWorkerIdBytes);
  id.front() = count++;
  return to_hex(id);
}

/// Identifies the machine by host name, boot id and mount namespace. Cloned machines share a host
/// name. Containers on one machine share its boot id and maybe its name, but not their mounts.
std::string describe_machine() {
  std::array<char, 256> host = {};
  ::gethostname(host.data(), host.size() - 1);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  const std::filesystem::path mounts = std::filesystem::read_symlink("/proc/self/ns/mnt", unknown);
  return concat(host.data(), " ", boot, " ", mounts.native());
}

}  // namespace

Reporter::Reporter(const std::shared_ptr<Store>& store, const SubscriberOptions& options)
    : is_secret_(!options.stream.secret.empty()), report_{{options.name}} {
  if (options.name.empty()) return;
  if (!is_worker_name(options.name)) {
    throw InvalidArgument(concat("the name ", quote(options.name), " must be plain text of up to ",
                                 kMaxWorkerNameBytes, " bytes"));
  }
  const std::string hash = to_hex(sha256(as_bytes(options.name))).substr(0, 32);
  heartbeats_.emplace(store, kWorkerPace, options.stream.warn,
                      [this, hash](WorkerRegistry& registry) {
                        post(registry);
                        return concat(kReportsFolder, "/", hash, "-", report_.id);
                      });
}

void Reporter::stand_for(const std::filesystem::path& path) {
  if (!heartbeats_) return;
  std::error_code failure;
  // A relative path would otherwise stay relative until the folder exists.
  const std::filesystem::path real =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, failure), failure);
  // Always end the path with a slash, or a folder would have two spellings.
  const Sha256 hash = sha256(as_bytes(concat(describe_machine(), (failure ? path : real) / "")));
  report_.id = to_hex(ByteView(hash).first(kWorkerIdBytes));
  is_on_disk_ = true;
}

void Reporter::post(WorkerRegistry& registry) {
  if (process_ != ::getpid() && !is_on_disk_) report_.id = new_worker_id();
  process_ = ::getpid();
  report_.heard = wall_time();
  report_.made = std::max(report_.heard, report_.made + 0.001);
  registry.add(report_);
}

void Reporter::amend(const std::function<bool()>& change) {
  if (heartbeats_)
    heartbeats_->edit([&](WorkerRegistry& registry) {
      if (!change()) return false;
      post(registry);
      return true;
    });
}

void Reporter::note_stream_seen(double head_time) {
  if (heartbeats_) heartbeats_->note_readers_time(head_time);
  amend([&] { return report_.made == 0; });
}

void Reporter::note_version(const std::string& stream, uint64_t sequence, const std::string& digest,
                            Seconds pause, uint64_t bytes) {
  amend([&] {
    WorkerStatus& worker = report_.worker;
    const bool had_error = sequence != 0 && !std::exchange(worker.error, "").empty();
    if (worker.sequence == sequence && report_.stream == stream && report_.digest == digest)
      return had_error;
    report_.digest = digest;
    report_.stream = stream;
    worker.sequence = sequence;
    worker.time = wall_time();
    worker.pause = pause;
    worker.bytes = bytes;
    return true;
  });
}

void Reporter::watch(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    bool is_news = false;
    amend([&] {
      const ErrorKind kind = error.kind();
      if (kind == ErrorKind::kCancelled || (report_.made == 0 && kind != ErrorKind::kTrustError))
        return false;
      // Reports are not encrypted, and a message may name tensors.
      const std::string text = is_secret_
                                   ? concat(to_string(kind))
                                   : as_worker_error(concat(to_string(kind), ": ", error.what()));
      is_news = std::exchange(report_.worker.error, text) != text;
      return is_news;
    });
    // Wait for the report to go out: the error may end the process, and an operator needs it.
    constexpr Seconds kLongestWait{0.25};
    if (is_news && error.kind() != ErrorKind::kStoreError) heartbeats_->await_sent(kLongestWait);
    throw;
  }
}

void Reporter::start() {
  amend([&] {
    const bool had_ended = std::exchange(report_.has_ended, false);
    return had_ended || (report_.made != 0 && process_ != ::getpid());
  });
  if (heartbeats_) heartbeats_->start();
}

void Reporter::stop() {
  amend([&] {
    if (is_on_disk_ || process_ != ::getpid()) return false;
    return !std::exchange(report_.has_ended, true);
  });
  if (heartbeats_) heartbeats_->stop();
}

}  // namespace weightpulse
