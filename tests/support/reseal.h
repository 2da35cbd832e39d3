#pragma once

#include "patch/container.h"

namespace weightpulse::test {

/// A patch with its segments or index altered, and every checksum made right again.
inline Bytes reseal(const Patch& good,
                    const std::function<void(Index&, std::vector<Bytes>&)>& alter) {
  Index index = good.container().index();
  std::vector<Bytes> segments;
  for (const Segment& segment : index.segments) {
    Buffer<uint8_t> scratch;
    const ByteView stored = good.container().read(segment, scratch);
    segments.emplace_back(stored.begin(), stored.end());
  }
  alter(index, segments);
  Bytes bytes;
  const Sink sink =
      Sink::serial([&](ByteView more) { bytes.insert(bytes.end(), more.begin(), more.end()); });
  write_header(sink);
  SegmentWriter writer(sink);
  for (size_t i = 0; i < index.segments.size(); ++i)
    writer.add(i, index.segments[i].range, index.segments[i].coding, segments[i]);
  index.segments = writer.finish();
  write_tail(index, sink);
  return bytes;
}

}  // namespace weightpulse::test
