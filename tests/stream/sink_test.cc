#include <gmock/gmock.h>

#include <future>

#include "base/pages.h"
#include "patch/container.h"
#include "store/stores.h"
#include "stream/format/download.h"
#include "stream/publish/parts.h"
#include "support/model.h"

namespace weightpulse::test {
namespace {

/// Places `bytes` in pieces of any size, and only then runs the copies, in any order.
void copy_out_of_order(const Sink& sink, ByteView bytes, Random& random) {
  std::vector<Sink::Copy> copies;
  while (!bytes.empty()) {
    const size_t size = std::min<size_t>(bytes.size(), random() % (1 << random() % 24));
    copies.push_back(sink.place(bytes.first(size)));
    bytes = bytes.subspan(size);
  }
  std::ranges::shuffle(copies, random);
  Sink::all_of(copies)();
}

TEST(Sinks, HoldTheSameBytesInWhateverOrderTheirCopiesRun) {
  Random random(1);
  const Bytes bytes = noise(37 << 20, random);
  Rope rope;
  copy_out_of_order(rope.sink(), bytes, random);
  EXPECT_TRUE(rope.read_all() == bytes);

  const StreamContext context(memory_store(), {.execution = {3}});
  for (const bool is_early : {false, true}) {
    Parts parts(context, 1, is_early);
    copy_out_of_order(parts.sink(), bytes, random);
    const std::vector<ObjectRef> objects = parts.finish();
    parts.store();
    EXPECT_EQ(objects.size(), is_early ? 5 : 1);
    Buffer<uint8_t> joined;
    for (const ObjectRef& object : objects) joined.append(download(context, object)->read_all());
    EXPECT_TRUE(Bytes(joined.begin(), joined.end()) == bytes);
  }
}

TEST(SegmentWriter, CopiesOneSegmentWhileAnotherIsStillBeingCopied) {
  std::promise<void> first_began;
  std::promise<void> second_ended;
  bool has_overlapped = false;
  SegmentWriter writer(Sink([&](ByteView bytes) -> Sink::Copy {
    if (bytes.size() == 2) return [&] { second_ended.set_value(); };
    return [&] {
      first_began.set_value();
      has_overlapped =
          second_ended.get_future().wait_for(std::chrono::minutes(1)) == std::future_status::ready;
    };
  }));
  std::thread first([&] { writer.add(0, {}, Coding::kDense, Bytes(1)); });
  first_began.get_future().wait();
  writer.add(1, {}, Coding::kDense, Bytes(2));
  first.join();
  EXPECT_TRUE(has_overlapped);
}

}  // namespace
}  // namespace weightpulse::test
