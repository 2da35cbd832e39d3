#include "checkpoint/files.h"

#include <weightpulse/folder.h>

#include "base/text.h"
#include "stream/subscribe/journal.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

/// A folder that holds the first of a signed stream's two versions.
class ProvedFiles : public testing::Test {
 protected:
  ProvedFiles() {
    keygen(scratch / "run");
    Publisher publisher(store, {.stream = {.sign_key = scratch / "run.key"}});
    train(publisher, trainer, 1);
    first = trainer.model();
    sync(store, folder);
    train(publisher, trainer, 1);
    const Patch journal = diff(first.view(), trainer.model().view(), {.codec = Codec::kAbsolute});
    replace_file(scratch / "journal", journal.blob().read_all());
  }

  /// Changes the last weight as another program would, a second later.
  void overwrite() const {
    const File opened = File::open_to_write(file);
    Bytes last(1);
    opened.read(opened.size() - 1, last);
    last[0] ^= 1;
    opened.write(opened.size() - 1, last);
    fs::last_write_time(file, fs::last_write_time(file) + std::chrono::seconds(1));
  }
  void replace_with_copy() const { replace_file(file, File::open(file).read_all()); }

  TemporaryFolder scratch;
  const fs::path folder = scratch / "model";
  const fs::path file = folder / kWeightsName;
  std::shared_ptr<Store> store = memory_store();
  Trainer trainer;
  Model first;
};

TEST_F(ProvedFiles, ACheckpointThatIsWrittenAfterItWasOpenedIsNotRead) {
  const Checkpoint opened = Checkpoint::open(folder);
  fs::create_hard_link(file, scratch / "link");
  EXPECT_EQ(digest(opened), digest(first.view()));
  overwrite();
  EXPECT_ERROR(digest(opened), "IoError.*something else changed");
  const auto onward = memory_store();
  EXPECT_ERROR(publish(opened, onward, 0), "IoError.*something else changed");
  EXPECT_FALSE(onward->get("head", {}));
}

TEST_F(ProvedFiles, ACheckpointOutlivesItsName) {
  const Checkpoint opened = Checkpoint::open(folder);
  sync(store, folder);
  EXPECT_EQ(digest(opened), digest(first.view()));
}

TEST_F(ProvedFiles, AJournalIsNotWrittenToAnotherFileOrThroughALink) {
  const Bytes before = File::open(file).read_all();
  const CheckpointFiles replaced(folder, CheckpointFiles::kEvenIfUnfinished);
  replace_with_copy();
  EXPECT_ERROR(check_not_replaced(replaced), "something else changed");
  EXPECT_ERROR(write_in_place(replaced, scratch / "journal", {}), "something else changed");
  const CheckpointFiles linked(folder, CheckpointFiles::kEvenIfUnfinished);
  fs::create_hard_link(file, scratch / "link");
  EXPECT_ERROR(write_in_place(linked, scratch / "journal", {}), "something else changed");
  EXPECT_TRUE(has_content(file, before));
}

TEST_F(ProvedFiles, AWriteThatGivesOtherWeightsLeavesTheFileMarked) {
  const CheckpointFiles files(folder, CheckpointFiles::kEvenIfUnfinished);
  overwrite();
  EXPECT_ERROR(write_in_place(files, scratch / "journal", {}), "something else changed");
  EXPECT_ERROR(Checkpoint::open(file), "CorruptData.*cut short");
  sync(store, folder);
  EXPECT_EQ(digest(Checkpoint::open(folder)), digest(trainer.model().view()));
}

TEST_F(ProvedFiles, WeightsThatNeedNoWriteAreProvedAgainIfTheHookChangesThem) {
  sync(store, scratch / "newest");
  fs::rename(file, scratch / "first");
  fs::copy_file(scratch / "newest" / kWeightsName, file);
  sync(store, folder, {.hooks = {.before_command = concat("mv ", scratch / "first", " ", file)}});
  EXPECT_EQ(digest(Checkpoint::open(folder)), digest(trainer.model().view()));
}

TEST_F(ProvedFiles, ADamagedNoteCannotOpenTheWayForARollback) {
  const SubscriberOptions trusting = {.stream = {.trust = {scratch / "run.pub"}}};
  sync(store, folder, {.subscriber = trusting});
  store->put("head", BlobView(read_key(*store, "versions/000000000001")));
  replace_file(folder / ".weightpulse.json", as_bytes("{"));
  EXPECT_ERROR(sync(store, folder, {.subscriber = trusting}), "TrustError.*is damaged");
  EXPECT_ERROR(EngineSubscriber(store, {.host_copy = folder, .subscriber = trusting}).fetch(),
               "TrustError.*is damaged");
  EXPECT_EQ(digest(Checkpoint::open(folder)), digest(trainer.model().view()));
}

}  // namespace
}  // namespace weightpulse::test
