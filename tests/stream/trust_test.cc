#include <thread>

#include "base/crypto.h"
#include "base/text.h"
#include "stream/format/attachments.h"
#include "stream/format/keyring.h"
#include "stream/log/commit_log.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

class Trust : public testing::Test {
 protected:
  Trust() {
    keygen(folder / "run");
    keygen(folder / "other");
  }

  std::shared_ptr<Store> published(const StreamOptions& options, int steps = 3) {
    auto store = memory_store();
    Publisher publisher(store, {.stream = options});
    train(publisher, trainer, steps);
    return store;
  }
  std::string sync_error(const std::shared_ptr<Store>& store, const SubscriberOptions& options) {
    return error_of([&] { Worker(store, trainer.model(), options).subscriber.sync(); });
  }
  void tamper_with_every_object(const StreamOptions& writer, const StreamOptions& reader);

  TemporaryFolder folder;
  Trainer trainer{2000};
  StreamOptions signing = {.sign_key = folder / "run.key"};
  StreamOptions trusting = {.trust = {folder / "run.pub"}};
  StreamOptions encrypting = {.secret = folder / "run.secret"};
};

TEST_F(Trust, OnlyPinnedKeysAreBelieved) {
  EXPECT_EQ(sync_error(published(signing), {.stream = trusting}), "no error");
  EXPECT_THAT(sync_error(published({}), {.stream = trusting}),
              testing::ContainsRegex("TrustError.*not signed"));
  const auto foreign = published({.sign_key = folder / "other.key"});
  EXPECT_THAT(sync_error(foreign, {.stream = trusting}),
              testing::ContainsRegex("TrustError.*not trusted"));
  EXPECT_ERROR(Publisher(foreign, {.stream = signing}), "TrustError");
  EXPECT_ERROR(Publisher(foreign), "TrustError.*needs a signing key");
  EXPECT_ERROR(merge(foreign), "TrustError.*needs a signing key");
  EXPECT_ERROR(Publisher(foreign, {.stream = {.sign_key = folder / "run.pub"}}),
               "InvalidArgument.*private key");
  EXPECT_ERROR(keygen(folder / "run"), "InvalidArgument.*never overwritten");
}

TEST_F(Trust, NoSignatureHoldsUnderAKeyOfSmallOrder) {
  const std::string zeros(62, '0');
  const std::string high = std::string(60, 'f') + "7f";
  // With R the neutral point and S zero, the equation holds for at least one message in eight.
  const std::string forgery = concat("01", zeros, "00", zeros);
  for (const std::string& y :
       {"00" + zeros, "01" + zeros, "ec" + high, "ed" + high, "ee" + high,
        std::string("26e8958fc2b227b045c3f489f2ef98f0d5dfac05d3c63339b13802886d53fc05"),
        std::string("c7176a703d4dd84fba3c0b760d10670f2a2053fa2c39ccc64ec7fd7792ac037a")}) {
    Bytes signature = from_hex(y + forgery).value_or(Bytes());
    ASSERT_EQ(signature.size(), 96);
    for (int message = 0; message < 128; ++message) {
      signature[31] ^= 0x80;
      EXPECT_FALSE(Keyring::is_valid(as_bytes(concat(message)), signature)) << y;
    }
  }
}

TEST_F(Trust, AForgedRecordWithAGoodChecksumIsRefused) {
  const auto store = published(signing);
  std::string head(as_text(read_key(*store, "head")));
  head.replace(head.find("\"step\":2"), 8, "\"step\":9");
  head.resize(head.size() - 65);
  head += to_hex(sha256(as_bytes(head))) + "\n";
  store->put("head", BlobView(as_bytes(head)));
  EXPECT_EQ(sync_error(store, {}), "no error");
  EXPECT_THAT(sync_error(store, {.stream = trusting}),
              testing::ContainsRegex("TrustError.*signature is wrong"));
}

TEST_F(Trust, RollbackAndOtherStreamsAreRefused) {
  const auto store = published(signing);
  Worker worker(store, trainer.model(), {.stream = trusting});
  worker.subscriber.sync();
  const Model held = worker.model;
  store->put("head", BlobView(read_key(*store, "versions/000000000002")));
  EXPECT_FALSE(worker.subscriber.fetch());
  EXPECT_ERROR(worker.subscriber.sync(), "TrustError.*rollback");

  trusting.stream_id = inspect(store).id;
  const auto other = published(signing, 5);
  for (const std::string& key : keys_of(*other)) store->put(key, BlobView(read_key(*other, key)));
  EXPECT_ERROR(worker.subscriber.sync(), "TrustError.*another stream");
  EXPECT_THAT(sync_error(store, {.stream = trusting}),
              testing::ContainsRegex("TrustError.*belongs to stream"));
  EXPECT_EQ(worker.model, held);
}

TEST_F(Trust, ARecordInTheWrongPlaceIsRefused) {
  const auto other = published(signing);
  const auto store = published(signing);
  for (const Bytes& wrong :
       {read_key(*other, "versions/000000000002"), read_key(*store, "versions/000000000001")}) {
    store->put("versions/000000000002", BlobView(wrong));
    EXPECT_THAT(sync_error(store, {.stream = trusting}),
                testing::ContainsRegex("TrustError.*is really version"));
  }
}

TEST_F(Trust, AnOldHeadIsRefusedOnRequest) {
  const auto store = published(signing);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_EQ(sync_error(store, {.max_age = Seconds(3600)}), "no error");
  EXPECT_THAT(sync_error(store, {.max_age = Seconds(0.01)}),
              testing::ContainsRegex("TrustError.*old"));
}

TEST_F(Trust, EncryptionHidesEverythingAndSpansChunks) {
  create_folders(folder / "files");
  replace_file(folder / "files/config.json", as_bytes("a confidential setting"));
  Model model;
  model.add("confidential.weight", DType::kU8, {9'000'000});
  model = scrambled(model, 1);
  const std::string sample(as_text(ByteView(model["confidential.weight"]).subspan(5'000'000, 32)));
  for (const bool encrypted : {false, true}) {
    const StreamOptions options = encrypted ? encrypting : StreamOptions();
    const auto store = memory_store();
    const Published done =
        Publisher(store, {.files = folder / "files", .stream = options}).publish(model.view(), 0);
    std::string all;
    for (const std::string& key : keys_of(*store))
      all += key + std::string(as_text(read_key(*store, key)));
    for (const std::string& secret : {sample, done.digest.hex(), std::string("config.json"),
                                      std::string("confidential.weight")}) {
      EXPECT_EQ(all.find(secret) == std::string::npos, encrypted);
    }
    Worker worker(store, model, {.stream = options});
    worker.subscriber.sync();
    EXPECT_EQ(worker.model, model);
  }
}

TEST_F(Trust, TheSecretMustMatchTheStream) {
  const auto store = published(encrypting);
  EXPECT_THAT(sync_error(store, {}),
              testing::ContainsRegex("TrustError.*needs the stream's secret"));
  EXPECT_THAT(sync_error(store, {.stream = {.secret = folder / "other.secret"}}),
              testing::ContainsRegex("TrustError.*another secret"));
  EXPECT_THAT(sync_error(published({}), {.stream = encrypting}),
              testing::ContainsRegex("TrustError.*not encrypted"));
}

TEST_F(Trust, SideFilesCannotLeaveTheFolder) {
  const auto store = published({});
  const StreamContext context(store, {});
  Record head = read_head(context);
  for (const char* name :
       {"../escape.json", "/tmp/escape.json", ".weightpulse.json", "model.safetensors",
        "a/../../b.json", "a//b.json", "../model.safetensors", "a/.git/config.json"}) {
    head.files = attach(context, encode_attachment(FolderFiles{.side_files = {{name, {}}}}), {}, 1);
    EXPECT_ERROR(read_folder_files(context, head), "CorruptData.*forbidden name");
  }
}

void Trust::tamper_with_every_object(const StreamOptions& writer, const StreamOptions& reader) {
  const auto store = published(writer);
  merge(store, {.spans = {2}, .anchor = true, .stream = writer});
  for (const std::string& key : keys_of(*store)) {
    const Bytes good = read_key(*store, key);
    // Hashes cover objects evenly, but records have parts, so every byte of the head is tried.
    for (size_t i = 0; i < good.size(); i += key == "head" ? 1 : 23) {
      Worker worker(store, trainer.model(), {.stream = reader});
      const Model before = worker.model;
      Bytes bad = good;
      bad[i] ^= 1 << i % 8;
      store->put(key, BlobView(bad));
      const std::string error = error_of([&] { worker.subscriber.sync(); });
      ASSERT_EQ(worker.model, error == "no error" ? trainer.model() : before) << key << " " << i;
      ASSERT_EQ(error == "no error", key != "head") << key << " " << error;
      // Old generations of the catalog are never read again.
      if (!key.starts_with("catalogs")) {
        ASSERT_THAT(error_of([&] { verify(store, reader); }), testing::StartsWith("CorruptData"))
            << key;
      }
      store->put(key, BlobView(good));
    }
  }
}

TEST_F(Trust, AChangeToAnyObjectIsRefusedOrRoutedAround) {
  tamper_with_every_object({}, {});
  signing.secret = trusting.secret = encrypting.secret;
  tamper_with_every_object(signing, trusting);
}

}  // namespace
}  // namespace weightpulse::test
