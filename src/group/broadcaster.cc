#include <weightpulse/internal/access.h>

#include "base/crypto.h"
#include "base/pages.h"
#include "group/collectives.h"
#include "patch/mirrored.h"
#include "patch/snapshot.h"

namespace weightpulse {

class Broadcaster::Impl {
 public:
  Impl(std::shared_ptr<Group> group, unsigned source, Transfer transfer, bool diff_on_device)
      : group_(std::move(group)),
        source_(source),
        transfer_(std::move(transfer)),
        diff_on_device_(diff_on_device) {
    if (!group_ || !transfer_) throw InvalidArgument("a broadcaster needs a group and a transfer");
  }

  Broadcast send(const Weights& weights, const DiffOptions& options, const std::string& views) {
    Broadcast done;
    group_->together([&] {
      check_role(true);
      share_views(views);
      const MemorySource given(weights);
      const CastSource fresh(given, options.cast);
      // A new snapshot gives an empty patch, so ranks that loaded the same model need no anchor.
      if (!snapshot_ || snapshot_->source().schema() != fresh.schema() ||
          common_ties(snapshot_->source().ties(), fresh.ties()) != snapshot_->source().ties()) {
        snapshot_.reset();
        snapshot_ = std::make_unique<Snapshot>(fresh, fresh.ties(), options.execution,
                                               gpus_of(fresh), diff_on_device_);
      }
      Edits edits;
      const auto encode = [&](const Source* before, const Source& after, Edits* found) {
        Rope rope;
        done.digest =
            write_patch(before, after, options.codec, options.execution, rope.sink(), found).target;
        return rope.read_all();
      };
      done.bytes = deliver(encode(&snapshot_->source(), fresh, &edits), {}).size();
      snapshot_->swap_with(edits, options.execution);
      done.repaired = ask_who_is_lost(false);
      if (!done.repaired.empty())
        deliver(encode(nullptr, snapshot_->source(), nullptr), done.repaired);
      group_->exchange();
    });
    return done;
  }

  Broadcast receive(Mirror& mirror, const Execution& execution) {
    Broadcast done;
    group_->together([&] {
      check_role(false);
      const std::string views = share_views("");
      const Patch patch = Patch::from_bytes(deliver({}, {}));
      const MutableWeights weights = mirror.attach(patch.tensors(), views);
      const std::vector<std::string> differing = mirror.read_back();
      std::optional<Update> update;
      bool is_lost = false;
      try {
        update = prepare(patch, weights, execution);
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kBaseMismatch && error.kind() != ErrorKind::kCorruptData)
          throw;
        is_lost = scan(MemoryTarget(weights, patch.tensors()), execution) != patch.target();
      }
      done = {patch.target(), patch.blob().size(), ask_who_is_lost(is_lost)};
      if (!done.repaired.empty()) {
        Bytes anchor = deliver({}, done.repaired);
        if (is_lost) update = prepare(Patch::from_bytes(std::move(anchor)), weights, execution);
      }
      const auto write = mirror.stage(names_to_write(update, differing), update);
      group_->exchange();
      if (update) update->commit();
      if (write) write();
    });
    return done;
  }

 private:
  void check_role(bool sends) const {
    if (sends != (group_->rank() == source_))
      throw InvalidArgument("the source rank must call send, and every other rank receive");
  }

  /// Gives every rank the source's views, which are sent only when they have changed.
  std::string share_views(const std::string& own) {
    const bool is_source = group_->rank() == source_;
    const std::vector<Sha256> hashes =
        exchange_values(*group_, sha256(as_bytes(is_source ? own : views_)));
    if (std::ranges::count(hashes, hashes.front()) != std::ssize(hashes))
      views_ = as_text(deliver({own.begin(), own.end()}, {}));
    return views_;
  }

  /// Sends the source rank's `bytes` to the `receivers`, or to all ranks if `receivers` is empty.
  Bytes deliver(Bytes bytes, std::vector<unsigned> receivers) {
    const std::vector<uint64_t> sizes = exchange_values<uint64_t>(*group_, bytes.size());
    if (source_ >= sizes.size()) throw InvalidArgument("the source is not a rank of the group");
    if (receivers.empty()) {
      for (unsigned rank = 0; rank < sizes.size(); ++rank) {
        if (rank != source_) receivers.push_back(rank);
      }
    }
    if (std::ranges::binary_search(receivers, group_->rank())) bytes.resize(sizes[source_]);
    // The transfer cannot report a failure, so all ranks first confirm that they have memory.
    group_->exchange();
    transfer_(bytes, receivers);
    return bytes;
  }

  std::vector<unsigned> ask_who_is_lost(bool is_lost) {
    const std::vector<uint8_t> answers = exchange_values<uint8_t>(*group_, is_lost ? 1 : 0);
    std::vector<unsigned> lost;
    for (unsigned rank = 0; rank < answers.size(); ++rank) {
      if (answers[rank] != 0) lost.push_back(rank);
    }
    return lost;
  }

  std::shared_ptr<Group> group_;
  unsigned source_;
  Transfer transfer_;
  bool diff_on_device_;
  std::string views_;
  std::unique_ptr<Snapshot> snapshot_;
};

Broadcaster::Broadcaster(std::shared_ptr<Group> group, unsigned source, Transfer transfer,
                         bool diff_on_device)
    : impl_(std::make_unique<Impl>(std::move(group), source, std::move(transfer), diff_on_device)) {
}
Broadcaster::Broadcaster(Broadcaster&&) noexcept = default;
Broadcaster& Broadcaster::operator=(Broadcaster&&) noexcept = default;
Broadcaster::~Broadcaster() = default;

Broadcast Broadcaster::send(const Weights& weights, const DiffOptions& options) {
  return impl_->send(weights, options, "");
}

Broadcast Broadcaster::receive(const MutableWeights& weights, const Execution& execution) {
  struct PlainMemory final : Mirror {
    MutableWeights attach(const Schema& /*tensors*/, const std::string& /*views*/) override {
      return weights;
    }
    MutableWeights weights;
  } mirror;
  mirror.weights = weights;
  return impl_->receive(mirror, execution);
}

Broadcast Internal::send(Broadcaster& broadcaster, const Weights& weights,
                         const DiffOptions& options, const std::string& views) {
  return broadcaster.impl_->send(weights, options, views);
}

Broadcast Internal::receive(Broadcaster& broadcaster, Mirror& weights, const Execution& execution) {
  return broadcaster.impl_->receive(weights, execution);
}

}  // namespace weightpulse
