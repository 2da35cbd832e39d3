// Each test holds one stage until the next has been seen to work.
#include <future>

#include "base/clock.h"
#include "base/parallel.h"
#include "stream/log/commit_log.h"
#include "support/ranks.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// Something that happens once, on any thread.
class Event {
 public:
  void set() {
    std::call_once(once_, [&] { promise_.set_value(); });
  }
  bool wait() const {
    return future_.wait_for(std::chrono::seconds(30)) == std::future_status::ready;
  }

 private:
  std::once_flag once_;
  std::promise<void> promise_;
  std::shared_future<void> future_ = promise_.get_future();
};

class Overlap : public testing::TestWithParam<bool> {
 protected:
  Overlap() {
    store_->is_far = true;
    keygen(scratch_ / "run");
    model_.add("a", DType::kU8, {13'000'000});
    model_.add("b", DType::kBF16, {9'000'001});
    model_ = scrambled(model_, 1);
  }

  StreamOptions options(Progress progress = {}) const {
    return {.secret = GetParam() ? scratch_ / "run.secret" : "",
            .execution = {1, std::move(progress)}};
  }
  void publish() {
    Publisher publisher(store_, {.stream = options()});
    publisher.publish(model_.view(), 0, {.anchor = true});
    publisher.flush();
  }
  std::vector<ObjectRef> parts() const {
    return open_head({store_, options()}, read_key(*store_, "head")).link.parts;
  }

  const TemporaryFolder scratch_;
  const std::shared_ptr<WatchedStore> store_ = std::make_shared<WatchedStore>(memory_store());
  Model model_;
};

TEST_P(Overlap, APartIsStoredBeforeTheEncodingEnds) {
  Event stored;
  std::vector<std::string> written;
  std::mutex mutex;
  store_->after = [&](std::string_view call, const std::string& key) {
    const std::scoped_lock lock(mutex);
    if (call == "put" || call == "create") written.push_back(key);
    if (call == "put" && key.starts_with("objects")) stored.set();
  };
  int held = 0;
  const Progress hold = [&](std::string_view stage, uint64_t done, uint64_t total) {
    if (stage == "compressing" && done > total / 2 && done < total) held += stored.wait() ? 1 : 0;
  };
  Publisher publisher(store_, {.stream = options(hold)});
  const Published published = publisher.publish(model_.view(), 0, {.anchor = true});
  publisher.flush();
  EXPECT_GT(held, 0);
  EXPECT_THAT(written.end()[-2], testing::StartsWith("versions/"));
  EXPECT_EQ(parts().size(), 4);
  Worker worker(store_, model_, {.stream = options()});
  EXPECT_EQ(worker.subscriber.sync().bytes, published.bytes);
  EXPECT_EQ(worker.model, model_);
}

TEST_P(Overlap, APartThatIsRefusedMakesNoVersion) {
  std::atomic<int> puts = 0;
  store_->before = [&](std::string_view call, const std::string& key) {
    if (call == "put" && key.starts_with("objects") && ++puts == 2) throw StoreError("it is full");
  };
  EXPECT_ERROR(publish(), "StoreError: it is full");
  EXPECT_THAT(store_->list("versions"), testing::IsEmpty());
}

TEST_P(Overlap, EachRankStoresSeveralParts) {
  ThreadRanks ranks(2);
  EXPECT_THAT(ranks.on_each([&](unsigned rank) {
    std::vector<Shard> shards;
    for (const Tensor& tensor : model_.view()) {
      const size_t half = tensor.data.size() / 4 * 2;
      shards.push_back({tensor.info, rank * half,
                        rank == 0 ? tensor.data.first(half) : tensor.data.subspan(half)});
    }
    ShardedPublisher publisher(store_, ranks.ranks_of(rank), {.stream = options()});
    publisher.publish(shards, 0, {.anchor = true});
    publisher.flush();
  }),
              kAllFine);
  EXPECT_EQ(parts().size(), 4);
  Worker worker(store_, model_, {.stream = options()});
  EXPECT_EQ(worker.subscriber.sync().bytes, inspect(store_, options()).links.back().bytes);
  EXPECT_EQ(worker.model, model_);
}

TEST_P(Overlap, DecodingStartsBeforeTheDownloadEnds) {
  publish();
  Event decoding;
  std::atomic<int> held = 0;
  store_->before = [&, last = parts().back().key](std::string_view, const std::string& key) {
    if (key == last) held += decoding.wait() ? 1 : -1;
  };
  const Progress note = [&](std::string_view stage, uint64_t, uint64_t) {
    if (stage == "verifying") decoding.set();
  };
  Worker worker(store_, model_, {.stream = options(note)});
  const Model before = worker.model;
  const StreamUpdate update = worker.subscriber.fetch_current();
  EXPECT_GT(held, 0);
  EXPECT_EQ(worker.model, before);
  store_->before = [](std::string_view, const std::string&) { FAIL() << "a read in the pause"; };
  update.commit();
  EXPECT_EQ(worker.model, model_);
}

TEST_P(Overlap, ABadPartIsGoneRoundWhileItIsDecoded) {
  publish();
  Worker worker(store_, model_, {.stream = options()});
  worker.subscriber.sync();
  const Model first = model_;
  model_ = scrambled(model_, 2);
  publish();
  const std::string key = parts()[2].key;
  Bytes damaged = read_key(*store_, key);
  damaged.back() ^= 1;
  store_->put(key, BlobView(damaged));
  EXPECT_ERROR(worker.subscriber.sync(), "CorruptData.*fail their SHA-256");
  EXPECT_EQ(worker.model, first);

  publish();
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, model_);
}

INSTANTIATE_TEST_SUITE_P(, Overlap, testing::Bool());

TEST(Threads, AHelpersFailureEndsTheCallersWaitForIt) {
  Event is_waiting;
  const auto task = [&](size_t /*index*/, unsigned worker) {
    if (worker == 0) {
      is_waiting.set();
      pause_for(Seconds(60));
      ADD_FAILURE() << "the caller's thread was never told";
    } else if (is_waiting.wait()) {
      throw IoError("a helper failed");
    }
  };
  EXPECT_ERROR(parallel_for(2, 2, task), "^IoError: a helper failed");
}

TEST(PeriodicAnchor, IsEncodedBesideThePatchesBehindIt) {
  const auto store = memory_store();
  Trainer trainer;
  Event overtaken;
  std::atomic<uint64_t> anchors = 0;
  // The frozen snapshot is read after the report of the tensor before, and so after the patches.
  const Progress hold = [&](std::string_view stage, uint64_t, uint64_t) {
    if (stage != "compressing" || anchors != 1) return;
    ++anchors;
    EXPECT_TRUE(overtaken.wait());
  };
  Model model = trainer.model();
  model.add("0 first", DType::kU8, {1});
  Publisher publisher(store, {.background = true, .stream = {.execution = {1, hold}}});
  std::vector<Model> versions;
  Worker worker(store, model);
  const auto step = [&] {
    for (const auto& [name, tensor] : trainer.step().tensors) model[name] = tensor.bytes;
    const uint64_t sequence = publisher.publish(versions.emplace_back(model).view(), 0).sequence;
    worker.subscriber.fetch_current(Seconds(30), {.sequence = sequence}).commit();
  };
  step();
  for (anchors = 1; anchors == 1;) step();
  for (int i = 0; i < 2; ++i) step();
  overtaken.set();
  publisher.flush();

  std::vector<Link> links = inspect(store).links;
  std::erase_if(links, [](const Link& link) { return link.start != 0 || link.end == 1; });
  const Link anchor = links.at(0);
  EXPECT_LE(anchor.end + 2, versions.size());
  Worker late(store, model);
  const StreamUpdate update = late.subscriber.fetch_current(Seconds(0), {.sequence = anchor.end});
  update.commit();
  EXPECT_EQ(update.info().patches, 0);
  EXPECT_EQ(late.model, versions[anchor.end - 1]);
}

}  // namespace
}  // namespace weightpulse::test
