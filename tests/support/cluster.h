#pragma once

#include "support/ranks.h"
#include "support/watched_store.h"

namespace weightpulse::test {

/// Ranks as threads, each with its own view of one store.
class Cluster : public ThreadRanks {
 public:
  Cluster(unsigned size, const std::shared_ptr<Store>& store, const PublisherOptions& options = {})
      : ThreadRanks(size), publishers_(size) {
    for (unsigned rank = 0; rank < size; ++rank)
      stores.push_back(std::make_shared<WatchedStore>(store));
    EXPECT_THAT(on_each([&](unsigned rank) {
                  publishers_[rank] =
                      std::make_unique<ShardedPublisher>(stores[rank], ranks_of(rank), options);
                }),
                testing::Each("no error"));
  }

  /// Splits each tensor unevenly, and leaves the last rank of three or more with none of "frozen".
  std::vector<Shard> shards(const Model& model, unsigned rank) const {
    std::vector<Shard> own;
    for (const Tensor& tensor : model.view()) {
      const uint64_t parts = tensor.info.name == "frozen" ? std::min<size_t>(2, publishers_.size())
                                                          : publishers_.size();
      const uint64_t size = (tensor.data.size() / 8 / parts + 3) * 8;
      const uint64_t start = std::min<uint64_t>(rank * size, tensor.data.size());
      own.push_back({tensor.info, start,
                     tensor.data.subspan(start, std::min(size, tensor.data.size() - start))});
    }
    return own;
  }

  /// Each rank's error.
  std::vector<std::string> publish(const std::function<std::vector<Shard>(unsigned)>& shards_of,
                                   int64_t step) {
    return on_each([&](unsigned rank) {
      const Published published = publishers_[rank]->publish(shards_of(rank), step);
      if (rank == 0) last = published;
    });
  }
  std::vector<std::string> publish(const Model& model, int64_t step) {
    return publish([&](unsigned rank) { return shards(model, rank); }, step);
  }
  std::vector<std::string> flush() {
    return on_each([&](unsigned rank) { publishers_[rank]->flush(); });
  }

  /// Gives the shards one at a time, last first, from memory that is then reused.
  std::vector<std::string> publish_streaming(const Model& model, int64_t step,
                                             const std::function<void(unsigned)>& midway = {}) {
    return on_each([&](unsigned rank) {
      const auto fill = [&](Intake& intake) {
        for (std::vector<Shard> own = shards(model, rank); !own.empty(); own.pop_back()) {
          Bytes passing(own.back().data.begin(), own.back().data.end());
          intake.add({{own.back().info, own.back().offset, passing}});
          std::ranges::fill(passing, 0xEE);
          if (midway) midway(rank);
        }
      };
      const Published published = publishers_[rank]->publish(fill, step);
      if (rank == 0) last = published;
    });
  }
  ShardedPublisher& publisher(unsigned rank) { return *publishers_[rank]; }
  uint64_t read_bytes() const {
    uint64_t total = 0;
    for (const auto& own : stores) total += own->read_bytes;
    return total;
  }

  std::vector<std::shared_ptr<WatchedStore>> stores;
  Published last;

 private:
  std::vector<std::unique_ptr<ShardedPublisher>> publishers_;
};

}  // namespace weightpulse::test
