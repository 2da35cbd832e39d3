#include "stream/fleet/reporter.h"

#include "base/clock.h"
#include "base/crypto.h"
#include "base/text.h"
#include "store/stores.h"

namespace weightpulse {
namespace {

constexpr Courier::Pace kWorkerPace = {Seconds(0.02), Seconds(10)};

std::string shortened(std::string_view message) {
  std::string text = printable(message).substr(0, kMaxWorkerErrorBytes);
  while (!is_utf8(text)) text.pop_back();
  return text;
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
  courier_.emplace(store, concat(kReportsFolder, "/", hash), kWorkerPace, options.stream.warn,
                   [this](Board& board) { return post(board); });
}

bool Reporter::post(Board& board) {
  report_.heard = wall_time();
  report_.made = std::max(report_.heard, report_.made + 0.001);
  board.add(report_);
  return true;
}

void Reporter::amend(const std::function<bool()>& change) {
  if (courier_) courier_->edit([&](Board& board) { return change() && post(board); });
}

void Reporter::note_stream_seen() {
  amend([&] { return report_.made == 0; });
}

void Reporter::note_version(const std::string& stream, uint64_t sequence, Seconds pause) {
  amend([&] {
    WorkerStatus& worker = report_.worker;
    const bool had_error = sequence != 0 && !std::exchange(worker.error, "").empty();
    if (worker.sequence == sequence && report_.stream == stream) return had_error;
    report_.stream = stream;
    worker.sequence = sequence;
    worker.time = wall_time();
    worker.pause = pause;
    return true;
  });
}

void Reporter::watch(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    amend([&] {
      const ErrorKind kind = error.kind();
      if (kind == ErrorKind::kCancelled || (report_.made == 0 && kind != ErrorKind::kTrustError))
        return false;
      // Reports are not encrypted, and a message may name tensors.
      const std::string text = is_secret_ ? concat(to_string(kind))
                                          : shortened(concat(to_string(kind), ": ", error.what()));
      return std::exchange(report_.worker.error, text) != text;
    });
    throw;
  }
}

void Reporter::start() {
  if (courier_) courier_->start();
}

void Reporter::stop() {
  if (courier_) courier_->stop();
}

}  // namespace weightpulse
