#pragma once

#include <numeric>

#include "support/placed.h"
#include "support/ranks.h"
#include "support/watched_store.h"

namespace weightpulse::test {

/// A trainer, and the ranks of an engine that follow it.
class PlacedRun : public ThreadRanks {
 public:
  PlacedRun(unsigned size, Codec codec)
      : ThreadRanks(size), publisher_(store, {.codec = codec}), subscribers_(size) {
    for (unsigned rank = 0; rank < size; ++rank) ranks.push_back(std::make_shared<BoxedModel>());
  }

  /// Rows of "q" and columns of "o" are split, and "norm" is on every rank.
  void add_layer(bool needs_proof = false) {
    const uint64_t rows = 32 * ranks.size();
    model.add("q", DType::kBF16, {rows, 48});
    model.add("o", DType::kBF16, {48, rows});
    model.add("norm", DType::kF32, {48});
    model = scrambled(model, 1);
    for (uint64_t rank = 0; rank < ranks.size(); ++rank) {
      ranks[rank]->add(info("q"), {32 * rank, 0}, {32, 48}, {0, 1});
      ranks[rank]->add(info("o"), {0, 32 * rank}, {48, 32}, {0, 1});
      ranks[rank]->add(info("norm"), {0}, {48}, {0});
      ranks[rank]->lists.needs_proof = needs_proof;
    }
  }
  TensorInfo info(const std::string& name) const {
    return {name, model.tensors.at(name).dtype, model.tensors.at(name).shape};
  }

  /// The engine loads the weights as they are now from a checkpoint.
  void start_engine() {
    options.started_from = folder / "first.safetensors";
    weightpulse::apply(std::vector{anchor(model.view())}, options.started_from);
    for (const auto& rank : ranks) rank->start_from(model);
  }

  /// Changes one byte in `period`.
  void step(size_t period = 200) {
    for (auto& [name, tensor] : model.tensors) {
      for (size_t i = 0; i < divide_up(tensor.bytes.size(), period); ++i)
        ++tensor.bytes[random_() % tensor.bytes.size()];
    }
    publish();
  }
  void publish() { sequence_ = publisher_.publish(model.view(), 0).sequence; }

  std::vector<std::string> update(bool complete = false) {
    took_anchor_ = false;
    return on_each([&](unsigned rank) {
      std::optional<PlacedSubscriber>& own = subscribers_[rank];
      if (!own) own.emplace(store, wrap(rank), options, std::make_shared<Group>(ranks_of(rank)));
      const std::optional<PlacedUpdate> fetched =
          own->fetch(Seconds(0), wanted.value_or(VersionSelector{.sequence = sequence_}), complete);
      if (rank == 0) last = fetched;
      if (fetched && fetched->info().from_anchor) took_anchor_ = true;
      if (fetched) fetched->commit();
      const Proof found = own->prove();
      if (rank == 0) proof = found;
    });
  }
  /// Updates, checks every rank's bytes, and says how it went.
  std::string follow(bool complete = false) {
    EXPECT_THAT(update(complete), kAllFine);
    for (const auto& rank : ranks) EXPECT_TRUE(rank->holds(model));
    if (!last) return "nothing";
    return std::string(last->is_empty()      ? "empty"
                       : last->is_complete() ? "complete"
                                             : "in place") +
           (took_anchor_ ? ", anchor" : "") + (last->info().repaired ? ", repaired" : "");
  }
  bool holds_version() const {
    return std::ranges::any_of(subscribers_, [](const auto& own) { return own && own->version(); });
  }

  TemporaryFolder folder;
  std::shared_ptr<Store> store = memory_store();
  Model model;
  std::vector<std::shared_ptr<BoxedModel>> ranks;
  /// What a rank's subscriber is given.
  std::function<std::shared_ptr<PlacedModel>(unsigned)> wrap = [this](unsigned rank) {
    return ranks[rank];
  };
  PlacedOptions options;
  std::optional<VersionSelector> wanted;  ///< By default, the version that was published last.
  std::optional<PlacedUpdate> last;
  Proof proof;

 private:
  Random random_{1};
  Publisher publisher_;
  uint64_t sequence_ = 0;
  std::atomic<bool> took_anchor_ = false;  ///< Of ranks that share a copy, only one does.
  std::vector<std::optional<PlacedSubscriber>> subscribers_;
};

/// Cuts a tensor along one axis among the ranks, each part in an order of its own.
inline void place_at_random(PlacedRun& run, const std::string& name, Random& random) {
  const Extents whole = placed_shape(run.info(name));
  const size_t axis = whole.empty() ? 0 : random() % whole.size();
  uint64_t start = 0;
  for (const auto& rank : run.ranks) {
    Extents offset(whole.size());
    Extents shape = whole;
    if (!whole.empty()) {
      offset[axis] = start;
      shape[axis] = whole[axis] - start;
      if (rank != run.ranks.back()) shape[axis] = random() % (shape[axis] + 1);
      start += shape[axis];
    }
    std::vector<size_t> order(whole.size());
    std::iota(order.begin(), order.end(), 0);
    if (random() % 2 == 0 && !order.empty())
      std::swap(order[random() % order.size()], order.back());
    rank->add(run.info(name), offset, shape, order, random() % 2 * 3);
  }
}

}  // namespace weightpulse::test
