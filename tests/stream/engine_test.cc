#include "support/engine.h"

#include <sys/stat.h>

#include "base/file.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

void load(const EngineUpdate& update, Model& model) {
  update.commit([&] {
    for (const TensorInfo& tensor : update.tensors()) write(update.changes(tensor.name), model);
  });
}

EngineUpdate next(EngineSubscriber& subscriber, const VersionSelector& version = {},
                  bool complete = false) {
  return subscriber.fetch(Seconds(0), version, complete)
      .value();  // NOLINT(bugprone-unchecked-optional-access)
}

class Engine : public testing::TestWithParam<Codec> {
 protected:
  bool has_copy() const { return GetParam() == Codec::kRelative; }
  EngineOptions options() const { return {has_copy() ? folder / "copy" : ""}; }

  TemporaryFolder folder;
  std::shared_ptr<WatchedStore> store = std::make_shared<WatchedStore>(memory_store());
  Publisher publisher{store, {.codec = GetParam()}};
  Trainer trainer{700'000};
  Model engine = scrambled(trainer.model(), 5);
};

INSTANTIATE_TEST_SUITE_P(Codecs, Engine, testing::Values(Codec::kRelative, Codec::kAbsolute));

TEST_P(Engine, FollowsByPositionsAndValuesAndSaysWhatWasVerified) {
  EngineSubscriber subscriber(store, options());
  EXPECT_FALSE(subscriber.fetch());
  for (const int steps : {2, 1, 3}) {
    const bool is_first = !subscriber.version();
    train(publisher, trainer, steps);
    const EngineUpdate update = next(subscriber);
    EXPECT_EQ(update.is_complete(), is_first);
    EXPECT_EQ(to_string(update.verified()), has_copy() ? "digest"
                                            : is_first ? "tensors"
                                                       : "patches");
    EXPECT_EQ(update.changes("layer.weight").is_whole, is_first);
    load(update, engine);
    EXPECT_EQ(engine, trainer.model());
    EXPECT_FALSE(subscriber.fetch());
  }
}

TEST_P(Engine, GivesWholeTensorsWhereItCan) {
  EngineSubscriber subscriber(store, options());
  train(publisher, trainer, 1);
  load(next(subscriber), engine);
  Model newest = train(publisher, trainer, 1).back();
  if (has_copy()) {
    EXPECT_TRUE(next(subscriber).whole("layer.weight").values == newest["layer.weight"]);
  } else {
    EXPECT_ERROR(next(subscriber).whole("layer.weight"), "InvalidArgument.*host_copy");
  }
  EXPECT_TRUE(next(subscriber, {}, true).whole("layer.weight").values == newest["layer.weight"]);
}

TEST_P(Engine, HoldsNoVersionAfterAFailedWriteAndThenGetsEverything) {
  EngineSubscriber subscriber(store, options());
  train(publisher, trainer, 1);
  load(next(subscriber), engine);
  train(publisher, trainer, 1);
  const EngineUpdate update = next(subscriber);
  EXPECT_ERROR(update.commit([] { throw IoError("out of memory"); }), "out of memory");
  EXPECT_FALSE(subscriber.version());
  EXPECT_ERROR(load(update, engine), "Conflict");
  engine = scrambled(engine, 6);
  load(next(subscriber), engine);
  EXPECT_EQ(engine, trainer.model());
}

TEST_P(Engine, RanksAgreeOnANamedVersion) {
  const std::vector<Model> models = train(publisher, trainer, 4);
  EngineSubscriber subscriber(store, options());
  for (const uint64_t sequence : {2, 3, 1, 4}) {
    load(next(subscriber, {.sequence = sequence}), engine);
    EXPECT_EQ(engine, models[sequence - 1]);
  }
  EXPECT_ERROR(subscriber.fetch(Seconds(0), {.sequence = 5}), "NotFound");
}

TEST_P(Engine, NoticesAReplacedStreamAtTheSameNumber) {
  train(publisher, trainer, 1);
  EngineSubscriber subscriber(store, options());
  load(next(subscriber), engine);
  for (const std::string& key : keys_of(*store)) store->remove(key);
  Publisher(store, {.codec = GetParam()}).publish(trainer.step().view(), 0);
  EXPECT_ERROR(subscriber.fetch(Seconds(0), {.sequence = 1}), "Conflict.*another stream");
}

TEST_P(Engine, CarriesEveryWidthOfElement) {
  Model model;
  for (const DType dtype :
       {DType::kF4, DType::kU8, DType::kF16, DType::kF32, DType::kI64, DType::kC64})
    model.add(std::string(to_string(dtype)), dtype, {4000});
  engine = model = scrambled(model, 1);
  EngineSubscriber subscriber(store, options());
  Random random(1);
  for (int step = 0; step < 6; ++step) {
    for (auto& [name, tensor] : model.tensors) {
      for (int i = 0; i < (step == 3 ? 3000 : 9); ++i)
        ++tensor.bytes[random() % tensor.bytes.size()];
    }
    publisher.publish(model.view(), step);
    if (step == 1) continue;
    load(next(subscriber), engine);
    EXPECT_EQ(engine, model);
  }
}

TEST(HostCopy, IsDownloadedOnceForAllTheRanksOfAHost) {
  const TemporaryFolder folder;
  const auto store = memory_store();
  Publisher publisher(store);
  Trainer trainer;
  std::vector<EngineSubscriber> ranks;
  std::vector<Model> engines(3, scrambled(trainer.model(), 1));
  ranks.reserve(engines.size());
  for (size_t rank = 0; rank < engines.size(); ++rank)
    ranks.emplace_back(store, EngineOptions{folder / "copy"});
  for (int step = 0; step < 3; ++step) {
    train(publisher, trainer, 1);
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      const EngineUpdate update = next(ranks[rank]);
      EXPECT_EQ(update.info().bytes != 0, rank == 0);
      load(update, engines[rank]);
      EXPECT_EQ(engines[rank], trainer.model());
    }
  }
  EXPECT_EQ(digest(Checkpoint::open(folder / "copy")), digest(trainer.model().view()));
  EXPECT_ERROR(EngineSubscriber(store).fetch(), "InvalidArgument.*host_copy");
}

TEST(HostCopy, IsPatchedInPlaceUnlessAnUpdateOrALinkStillNeedsIt) {
  const TemporaryFolder folder;
  const fs::path file = folder / "copy/model.safetensors";
  const auto store = memory_store();
  create_folders(folder / "side");
  replace_file(folder / "side/modeling.py", as_bytes("print()"));
  replace_file(folder / "side/config.json", as_bytes("{}"));
  Publisher publisher(store, {.files = folder / "side"});
  Trainer trainer;
  Model engine = trainer.model();
  EngineSubscriber subscriber(store, {folder / "copy"});
  const auto is_replaced_by_a_step = [&] {
    struct stat before = {};
    struct stat after = {};
    ::stat(file.c_str(), &before);
    train(publisher, trainer, 1);
    load(next(subscriber), engine);
    EXPECT_EQ(engine, trainer.model());
    EXPECT_EQ(digest(Checkpoint::open(file)), digest(engine.view()));
    ::stat(file.c_str(), &after);
    return before.st_ino != after.st_ino;
  };
  EXPECT_TRUE(is_replaced_by_a_step());
  EXPECT_FALSE(is_replaced_by_a_step());
  EXPECT_THAT(list_folder(folder / "copy"),
              testing::ElementsAre(".weightpulse.json", ".weightpulse.patch", "model.safetensors"));

  Model held = engine;
  EngineSubscriber slow(store, {folder / "copy"});
  const EngineUpdate unwritten = next(slow);
  EXPECT_TRUE(is_replaced_by_a_step());
  EXPECT_TRUE(unwritten.whole("layer.weight").values == held["layer.weight"]);

  held = engine;
  fs::create_hard_link(file, folder / "linked");
  EXPECT_TRUE(is_replaced_by_a_step());
  EXPECT_EQ(digest(Checkpoint::open(folder / "linked")), digest(held.view()));

  // As if a rank had been killed while it patched.
  File::open_private(file).write(fs::file_size(file) - 9, as_bytes("half-done"));
  EXPECT_TRUE(is_replaced_by_a_step());
}

TEST(HostCopy, NeverFollowsAStoreBackwards) {
  const TemporaryFolder folder;
  const auto store = memory_store();
  Publisher publisher(store);
  Trainer trainer;
  train(publisher, trainer, 2);
  const Bytes old_head = read_key(*store, "head");
  const EngineOptions options = {folder / "copy"};
  EngineSubscriber lagging(store, options);
  (void)next(lagging);
  train(publisher, trainer, 2);
  (void)EngineSubscriber(store, options).fetch();
  store->put("head", BlobView(old_head));
  EXPECT_ERROR(sync(store, folder / "copy"), "TrustError.*rollback");
  EXPECT_ERROR(EngineSubscriber(store, options).fetch(), "TrustError.*rollback");
  EXPECT_ERROR(EngineSubscriber(store, options).fetch(Seconds(0), {.sequence = 2}),
               "TrustError.*rollback");
  EXPECT_ERROR(lagging.fetch(), "TrustError.*rollback");
  EXPECT_EQ(digest(Checkpoint::open(folder / "copy")), digest(trainer.model().view()));

  // A copy that an earlier run left is only a cache, so another stream may take it over.
  const auto other = memory_store();
  Publisher(other).publish(trainer.step().view(), 0);
  EXPECT_ERROR(EngineSubscriber(other, options).fetch(), "no error");
}

TEST(AbsoluteStream, LetsARankDownloadOnlyItsTensors) {
  const auto store = std::make_shared<WatchedStore>(memory_store());
  Model model;
  for (const char* name : {"layer.10", "layer.2", "layer.9"})
    model.add(name, DType::kU8, {12 << 20});
  model = scrambled(model, 1);
  Publisher(store, {.codec = Codec::kAbsolute}).publish(model.view(), 0);
  store->read_bytes = 0;
  EngineSubscriber one(store, {.wants = [](const std::string& name) { return name == "layer.2"; }});
  const EngineUpdate update = next(one);
  EXPECT_THAT(update.tensors(), testing::ElementsAre(testing::Field(&TensorInfo::name, "layer.2")));
  EXPECT_TRUE(update.whole("layer.2").values == model["layer.2"]);
  EXPECT_LT(store->read_bytes, 24 << 20);
  EngineSubscriber all(store);
  EXPECT_EQ(next(all).tensors().back().name, "layer.10");
}

TEST(Changes, OfAPreparedUpdateLeadToItsTarget) {
  Trainer trainer(700'000);
  const Model before = trainer.model();
  const Model after = trainer.step();
  for (const Patch& patch : {diff(before.view(), after.view()), anchor(after.view())}) {
    Model held = before;
    Model engine = before;
    const Update update = prepare(patch, held.target());
    for (const std::string& name : update.changed_tensors()) write(update.changes(name), engine);
    EXPECT_EQ(engine, after);
    EXPECT_EQ(held, before);
  }
}

}  // namespace
}  // namespace weightpulse::test
