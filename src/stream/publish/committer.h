#pragma once

#include <weightpulse/publisher.h>

#include <atomic>

#include "stream/format/attachments.h"
#include "stream/format/draft.h"

namespace weightpulse {

/// The one who commits to a stream. It belongs to one thread at a time.
class Committer {
 public:
  /// Finds the newest version, and checks that the store can keep publishers apart.
  Committer(std::shared_ptr<Store> store, const PublisherOptions& options);

  const StreamContext& context() const { return context_; }
  const std::optional<Record>& head() const { return head_; }
  /// From the next version on, these travel with the stream.
  void set_files(const FolderFiles& files) { files_ = encode_attachment(files); }

  /// Finds out what a failed commit really did. Throws Conflict if somebody else has committed.
  void refresh();
  /// Throws SchemaMismatch unless a patch can lead from the head to these tensors.
  void check_schema(const Schema& schema) const;
  /// After any failure, call `refresh` before anything else.
  const Record& commit(const Draft& draft);

  /// Makes the next commit work out the real cost of joining, in case an anchor never landed.
  void doubt_join_cost() { join_in_doubt_ = true; }

  /// What is left to do after the last commit: an anchor if one is due, and a prune. `weights`
  /// must hold that version and are read now. The returned task may be run later on any thread,
  /// while the writer lives. Faults are only reported, since the version stands without either.
  std::function<void()> plan_upkeep(const Source& weights);
  /// The same with an anchor that the caller makes, which it need do only if `anchor_due`.
  std::function<void()> plan_upkeep(
      const std::function<std::shared_ptr<const Draft>()>& make_anchor);
  bool anchor_due() const;

 private:
  void check_unchanged();
  [[noreturn]] void throw_beaten(const Record& rival) const;
  uint64_t join_bytes(const Record& record);
  void report_faults(const std::function<void()>& upkeep);

  StreamContext context_;
  Codec codec_;
  std::optional<Retention> retention_;
  bool single_writer_;
  std::string id_;
  std::optional<Record> head_;
  std::optional<Bytes> files_;
  bool upkeep_due_ = false;
  std::atomic<bool> join_in_doubt_ = false;
};

}  // namespace weightpulse
