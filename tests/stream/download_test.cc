#include "stream/format/download.h"

#include "stream/format/key_names.h"
#include "stream/format/objects.h"
#include "support/watched_store.h"

namespace weightpulse::test {
namespace {

using key_names::kChunkBytes;

class KeptDownload : public testing::TestWithParam<bool> {
 protected:
  StreamOptions options() const {
    if (!GetParam()) return {.execution = {1}};
    keygen(scratch_ / "run");
    return {.secret = scratch_ / "run.secret", .execution = {1}};
  }

  StoredLink upload(uint64_t from, uint64_t to) {
    plain_.resize(3 * kChunkBytes - 100);
    std::ranges::generate(plain_, Random(to));
    Upload upload(context_);
    upload.append(plain_);
    upload.finish();
    return {.from = from, .to = to, .object = upload.send(*store_, to)};
  }

  /// Fails once `chunks` have come. Returns how many did.
  uint64_t try_download(DownloadArea& area, const StoredLink& link, uint64_t chunks) {
    uint64_t count = 0;
    store_->before = [&](std::string_view, const std::string& key) {
      if (key == link.object.key && count == chunks) throw StoreError("the link is down");
      count += key == link.object.key ? 1 : 0;
    };
    area.progress();
    area.make_room({&link, 1}, 4 * kChunkBytes);
    error_of([&] {
      EXPECT_TRUE(download(context_, {&link.object, 1}, area).front().blob->read_all() == plain_);
    });
    store_->before = store_->after;
    return count;
  }

  const TemporaryFolder scratch_;
  const fs::path folder_ = scratch_ / "kept";
  const fs::path file_ = folder_ / ".weightpulse.download";
  const std::shared_ptr<WatchedStore> store_ = std::make_shared<WatchedStore>(memory_store());
  const StreamContext context_{store_, options()};
  Bytes plain_;
};

TEST_P(KeptDownload, OutlivesAFailedCall) {
  const StoredLink anchor = upload(0, 1);
  DownloadArea area;
  EXPECT_EQ(try_download(area, anchor, 2), 2);
  EXPECT_EQ(area.progress().at(anchor.object.key), 2 * kChunkBytes);
  EXPECT_EQ(try_download(area, anchor, 9), 1);
}

TEST_P(KeptDownload, ChecksWhatAnEarlierProcessLeft) {
  const StoredLink anchor = upload(0, 1);
  {
    DownloadArea area(folder_);
    try_download(area, anchor, 2);
  }
  File::open_private(file_).write(5000, as_bytes("damage"));
  DownloadArea area(folder_);
  EXPECT_EQ(try_download(area, anchor, 9), 2);
  area.clear();
  EXPECT_FALSE(is_present(file_));
}

TEST_P(KeptDownload, StaysWithinItsBound) {
  DownloadArea area(folder_);
  try_download(area, upload(0, 1), 1);
  try_download(area, upload(0, 2), 1);
  EXPECT_LT(fs::file_size(file_), 4 * kChunkBytes);
  for (uint64_t to = 3; to < 6; ++to) {
    try_download(area, upload(to - 1, to), 1);
    EXPECT_LT(fs::file_size(file_), (3 + 4) * kChunkBytes);
  }
}

TEST_P(KeptDownload, IsNotShared) {
  const StoredLink anchor = upload(0, 1);
  DownloadArea first(folder_);
  DownloadArea second(folder_);
  try_download(first, anchor, 2);
  EXPECT_EQ(try_download(second, anchor, 9), 3);
  second.clear();
  EXPECT_TRUE(is_present(file_));
}

TEST_P(KeptDownload, AnObjectIsTheSameOnAnyNumberOfThreads) {
  const ObjectRef expected = upload(0, 1).object;
  for (const unsigned threads : {2, 3, 5}) {
    StreamOptions several = {.execution = {threads}};
    if (GetParam()) several.secret = scratch_ / "run.secret";
    Upload again({store_, several}, expected.salt);
    again.append(ByteView(plain_).first(5));
    again.append(ByteView(plain_).subspan(5));
    again.finish();
    EXPECT_EQ(again.send(*store_, 1).key, expected.key);
    EXPECT_TRUE(download(context_, expected)->read_all() == plain_);
  }
}

INSTANTIATE_TEST_SUITE_P(, KeptDownload, testing::Bool());

}  // namespace
}  // namespace weightpulse::test
