// Checks that stand behind others, and that only an unlucky order of events reaches.
#include <thread>

#include "stream/format/envelope.h"
#include "stream/format/record.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class Guards : public testing::Test {
 protected:
  /// Fails the next commit, and returns a function that lands it after all.
  std::function<void()> fail_a_commit() {
    Bytes record;
    store->after = [&](std::string_view call, const std::string& key) {
      if (call != "create") return;
      record = read_key(*inner, key);
      inner->remove(key);
      throw StoreError("timed out");
    };
    EXPECT_ERROR(publisher.publish(trainer.step().view(), 1), "timed out");
    store->after = store->before;
    return [this, record] { inner->create(kSecond, BlobView(record)); };
  }

  void expect_recovery() {
    store->before = store->after;
    publisher.publish(trainer.step().view(), 9);
    Worker worker(inner, trainer.model());
    worker.subscriber.sync();
    EXPECT_EQ(worker.model, trainer.model());
  }

  static constexpr const char* kSecond = "versions/000000000002";
  std::shared_ptr<Store> inner = memory_store();
  std::shared_ptr<WatchedStore> store = std::make_shared<WatchedStore>(inner);
  Trainer trainer;
  Publisher publisher{store};
  std::vector<Model> models = train(publisher, trainer, 1);
};

TEST_F(Guards, ALateCommitIsNotTakenForTheNextOne) {
  const auto land = fail_a_commit();
  store->before = [&](std::string_view call, const std::string& /*key*/) {
    if (call == "create") land();
  };
  EXPECT_ERROR(publisher.publish(trainer.step().view(), 2), "landed after all");
  expect_recovery();
}

TEST_F(Guards, NoPatchIsCommittedOnAnotherBase) {
  const auto land = fail_a_commit();
  int looks = 0;
  store->before = [&](std::string_view /*call*/, const std::string& key) {
    if (key != "head" || ++looks != 2) return;
    land();
    inner->put("head", BlobView(read_key(*inner, kSecond)));
  };
  EXPECT_ERROR(publisher.publish(trainer.step().view(), 2), "landed after all");
  expect_recovery();
}

TEST_F(Guards, ARivalThatCommitsAtTheLastMomentIsAConflict) {
  store->before = [&](std::string_view call, const std::string& /*key*/) {
    if (call == "create") Publisher(inner).publish(models[0].view(), 5);
  };
  EXPECT_ERROR(publisher.publish(trainer.step().view(), 1), "Conflict: another publisher");
}

/// Stands for an optimizer that does not wait for `publish`.
__attribute__((no_sanitize("thread"))) void scribble(volatile uint8_t* bytes, size_t size,
                                                     const std::atomic<bool>& stop) {
  for (size_t i = 0; !stop; i = (i + 194) % size) bytes[i] = bytes[i] ^ 1;
}

TEST_F(Guards, WeightsThatChangeWhileTheyAreReadAreNamedAsTheCause) {
  Bytes weights(1 << 20);
  const Weights view = {{{"w", DType::kBF16, {weights.size() / 2}}, weights}};
  publisher.publish(view, 1, {.anchor = true});
  std::atomic<bool> stop = false;
  std::thread optimizer([&] { scribble(weights.data(), weights.size(), stop); });
  std::string error = "no error";
  for (int step = 0; step < 1000 && error == "no error"; ++step)
    error = error_of([&] { publisher.publish(view, step); });
  stop = true;
  optimizer.join();
  EXPECT_THAT(error, testing::HasSubstr("changed while"));
  EXPECT_ERROR(verify(inner), "no error");
}

TEST_F(Guards, ARecordMustBeTheOneThatItsSuccessorNames) {
  train(publisher, trainer, 2, 1);
  Record record = parse_record(unseal(read_key(*inner, kSecond), Keyring({}), "").body, "");
  record.version.step = 77;
  inner->put(kSecond, BlobView(seal(to_json(record), Keyring({}))));
  EXPECT_ERROR(Worker(inner, models[0]).subscriber.sync(Seconds(0), {.step = 77}),
               "TrustError.*successor");
}

TEST_F(Guards, ACopyOfTheCatalogThatWentBackHidesNoAnchor) {
  train(publisher, trainer, 2, 1);
  merge(inner, {.spans = {2}});
  const Bytes old_copy = read_key(*inner, "catalog");
  merge(inner, {.spans = {}, .anchor = true});
  prune(inner, {1, 1, Seconds(0)});
  inner->put("catalog", BlobView(old_copy));
  EXPECT_EQ(verify(inner).versions.size(), 1);
  Worker worker(inner, trainer.model());
  worker.subscriber.sync();
  EXPECT_EQ(worker.model, trainer.model());
}

TEST(SharedMemory, NeverGetsTwoContents) {
  Model wanted;
  wanted.add("a", DType::kU8, {64});
  wanted.add("b", DType::kU8, {64})[3] = 1;
  const Patch patch = anchor(wanted.view());
  Bytes memory(100, 9);
  const auto views = [&](size_t offset) -> MutableWeights {
    return {{patch.tensors()[0], std::span(memory).first(64)},
            {patch.tensors()[1], std::span(memory).subspan(offset, 64)}};
  };
  EXPECT_ERROR(weightpulse::apply(patch, views(0)), "SchemaMismatch.*untie");
  EXPECT_ERROR(weightpulse::apply(patch, views(36)), "InvalidArgument.*overlap");
  EXPECT_EQ(memory, Bytes(100, 9));
}

}  // namespace
}  // namespace weightpulse::test
