#pragma once

#include <list>

#include "base/task.h"
#include "simulation/world.h"
#include "support/resharded.h"

namespace weightpulse::test {

/// One life of a trainer: one rank or several, in the foreground or the background. Each life
/// shards the weights anew.
class SimulatedTrainer {
 public:
  explicit SimulatedTrainer(World& world)
      : world_(world), slots_(std::max<uint64_t>(1, world.pick(4))), publishers_(slots_.size()) {
    for (size_t rank = 1; rank < slots_.size(); ++rank) cuts_.push_back(world.pick(101));
    std::ranges::sort(cuts_);
  }

  World::Outcome start() {
    const PublisherOptions options = {.codec = world_.codec,
                                      .background = world_.pick(2) == 0,
                                      .keep_every_step = world_.pick(3) == 0,
                                      .retention = world_.retention,
                                      .stream = World::options(),
                                      .check_replicas = world_.pick(2) == 0};
    return on_each([&](unsigned rank) {
      const auto store =
          view_of(world_, world_.pick(2) == 0 ? UnreliableStore::kSlow : UnreliableStore::kPlain);
      if (slots_.size() == 1) {
        alone_.emplace(store, options);
        return;
      }
      publishers_[rank].emplace(store, ranks_of(rank), options);
    });
  }

  World::Outcome publish(int64_t step, bool anchor) {
    const Model& model = world_.published.at(step);
    const bool streaming = world_.pick(3) == 0;
    return on_each([&](unsigned rank) {
      const auto give = [&](auto& intake, auto tensors) {
        for (; !tensors.empty(); tensors.pop_back()) {
          check_interrupt();
          intake.add({tensors.back()});
        }
      };
      Published done;
      if (alone_) {
        done = streaming ? alone_->publish([&](Intake& intake) { give(intake, model.view()); },
                                           step, {.anchor = anchor})
                         : alone_->publish(model.view(), step, {.anchor = anchor});
      } else if (holds_boxes_) {
        Group group(ranks_of(rank));
        std::optional<Resharded> own;
        group.together([&] { own.emplace(group, model, boxes(model, rank)); });
        if (own) done = publishers_[rank]->publish(own->tensors, step, {.anchor = anchor});
      } else {
        done = streaming
                   ? publishers_[rank]->publish(
                         [&](Intake& intake) { give(intake, shards(model, rank)); }, step,
                         {.anchor = anchor})
                   : publishers_[rank]->publish(shards(model, rank), step, {.anchor = anchor});
      }
      const InterruptScope uninterrupted({});
      EXPECT_EQ(done.digest, digest(model.view(), {1}));
      last_step_ = step;
    });
  }

  /// Unless an earlier call has failed, the last step must then be the newest version.
  World::Outcome flush() {
    return on_each([&](unsigned rank) {
      const std::optional<Version> newest = alone_ ? alone_->flush() : publishers_[rank]->flush();
      if (!last_step_) return;
      EXPECT_EQ(newest.value_or(Version{.step = -1}).step, last_step_);
    });
  }

  /// `wait_for` may be true of the newest version only if the worker has held it.
  World::Outcome wait_for_worker() {
    return on_each([&](unsigned rank) {
      const auto wait = [&](auto& publisher) {
        const std::optional<Version> newest = publisher.flush();
        if (!newest || !last_step_ || !publisher.wait_for(newest->sequence, {}, Seconds(0))) return;
        EXPECT_TRUE(world_.was_held(*newest)) << "version " << newest->sequence;
      };
      alone_ ? wait(*alone_) : wait(*publishers_[rank]);
    });
  }

 private:
  std::vector<Shard> shards(const Model& model, unsigned rank) const {
    std::vector<Shard> own;
    for (const Tensor& tensor : model.view()) {
      const auto cut = [&](size_t i) {
        return i == 0             ? 0
               : i > cuts_.size() ? tensor.data.size()
                                  : tensor.data.size() * cuts_[i - 1] / 400 * 4;
      };
      own.push_back(
          {tensor.info, cut(rank), tensor.data.subspan(cut(rank), cut(rank + 1) - cut(rank))});
    }
    return own;
  }

  /// Cuts the last axis of each tensor. Every rank holds the first column too, as a replica.
  std::vector<Placement> boxes(const Model& model, unsigned rank) const {
    std::vector<Placement> own;
    for (const Tensor& tensor : model.view()) {
      const Extents& shape = tensor.info.shape;
      const auto cut = [&](size_t i) {
        return 1 + (shape.back() - 1) * (i == 0 ? 0 : i > cuts_.size() ? 100 : cuts_[i - 1]) / 100;
      };
      for (const auto& [start, end] :
           {std::pair<uint64_t, uint64_t>(0, 1), {cut(rank), cut(rank + 1)}}) {
        own.push_back({tensor.info.name, Extents(shape.size()), shape});
        own.back().offset.back() = start;
        own.back().shape.back() = end - start;
      }
    }
    return own;
  }

  Ranks ranks_of(unsigned rank) {
    return {rank, [this, rank](ByteView own) { return gather(rank, own); }};
  }

  std::vector<Bytes> gather(unsigned rank, ByteView own) {
    slots_[rank].assign(own.begin(), own.end());
    const uint64_t round = arrivals_++ / slots_.size();
    if (arrivals_ % slots_.size() == 0) gathered_ = slots_;
    world_.scheduler.await([&] { return arrivals_ / slots_.size() > round; });
    return gathered_;
  }

  /// What fails on one rank must fail on all.
  World::Outcome on_each(const std::function<void(unsigned)>& call) {
    std::vector<World::Outcome> outcomes;
    std::list<Task> ranks;
    for (unsigned rank = 0; rank < slots_.size(); ++rank) {
      ranks.emplace_back([&, rank] {
        const InterruptScope scope(
            [&, checks = world_.goes_wrong() ? world_.pick(12) : UINT64_MAX]() mutable {
              if (checks-- == 0) throw Interruption();
            });
        outcomes.push_back(world_.survive([&] { call(rank); }));
      });
    }
    world_.scheduler.await([&] { return outcomes.size() == slots_.size(); });
    const auto [best, worst] = std::ranges::minmax(outcomes);
    EXPECT_EQ(best == World::kDone, worst == World::kDone) << world_.last_error;
    if (worst != World::kDone) last_step_.reset();
    return worst;
  }

  World& world_;
  const bool holds_boxes_ = world_.pick(3) == 0;
  std::vector<uint64_t> cuts_;  ///< Between the ranks, in percent.
  std::vector<Bytes> slots_;
  std::vector<Bytes> gathered_;
  uint64_t arrivals_ = 0;
  std::optional<int64_t> last_step_;
  std::optional<Publisher> alone_;
  std::vector<std::optional<ShardedPublisher>> publishers_;
};

}  // namespace weightpulse::test
