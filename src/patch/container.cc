#include "patch/container.h"

#include "base/interrupt.h"
#include "base/text.h"
#include "kernels/crc.h"

namespace weightpulse {
namespace {

constexpr std::string_view kSignature = "WPULSE";
constexpr uint16_t kFormatVersion = 1;
constexpr size_t kHeaderBytes = 8;
// The size of the index, then the CRC of the index and that size.
constexpr size_t kFooterBytes = 16;
constexpr uint64_t kMaxIndexBytes = 512 << 20;
constexpr uint64_t kMaxEarlyBytes = 16 << 20;

uint32_t check_of(ByteView bytes) { return static_cast<uint32_t>(crc::of(bytes)); }

Index load_index(const Blob& blob) {
  const uint64_t size = blob.size();
  if (size < kHeaderBytes + kFooterBytes)
    throw CorruptData(concat("it is cut short at ", size, " bytes"));
  std::array<uint8_t, kFooterBytes> footer = {};
  blob.read(size - kFooterBytes, footer);
  const auto index_size = load<uint64_t>(footer.data());
  if (index_size > std::min(kMaxIndexBytes, size - kHeaderBytes - kFooterBytes)) {
    throw CorruptData("it is cut short or its end is damaged");
  }
  const uint64_t index_at = size - kFooterBytes - index_size;
  Bytes checked(index_size + 8);
  blob.read(index_at, checked);
  if (crc::of(checked) != load<uint64_t>(footer.data() + 8)) {
    throw CorruptData("it is cut short or its index is damaged");
  }
  return read_index(ByteView(checked).first(index_size), kHeaderBytes, index_at);
}

Bytes header_of(const Blob& blob) {
  Bytes header(std::min<uint64_t>(kHeaderBytes, blob.size()));
  blob.read(0, header);
  return header;
}

}  // namespace

bool Container::has_signature(const Blob& blob) {
  return as_text(header_of(blob)).starts_with(kSignature);
}

Container::Container(std::shared_ptr<const Blob> blob, std::string label)
    : blob_(std::move(blob)), label_(std::move(label)) {
  const Bytes header = header_of(*blob_);
  if (!kSignature.starts_with(as_text(header).substr(0, kSignature.size()))) {
    throw CorruptData(concat(label_, " is not a weightpulse patch, or its start is damaged"));
  }
  const uint16_t version =
      header.size() == kHeaderBytes ? load<uint16_t>(&header[6]) : kFormatVersion;
  if (version != kFormatVersion) {
    throw UnsupportedFormat(concat(label_, " has format ", version,
                                   ", but this release reads format ", kFormatVersion,
                                   "; upgrade weightpulse"));
  }
  try {
    index_ = load_index(*blob_);
  } catch (const CorruptData& error) {
    throw CorruptData(concat(label_, ": ", error.what()));
  }
}

Container::Container(const Container& whole, std::shared_ptr<const Index> like)
    : blob_(whole.blob_),
      label_(whole.label_),
      index_{.codec = whole.index_.codec,
             .base = whole.index_.base,
             .target = whole.index_.target,
             .changed = whole.index_.changed,
             .segments = whole.index_.segments,
             .like = std::move(like)} {}

ByteView Container::read(const Segment& segment, Buffer<uint8_t>& scratch) const {
  blob_->read(segment.stored_at, scratch.reset(segment.stored_size));
  if (check_of(scratch) != segment.check)
    corrupt(segment.range.tensor, "a segment fails its checksum");
  return scratch;
}

void Container::check_segments() const {
  Buffer<uint8_t> scratch;
  for (const Segment& segment : index_.segments) {
    check_interrupt();
    read(segment, scratch);
  }
}

void Container::corrupt(size_t tensor, std::string_view why) const {
  throw CorruptData(
      concat(label_, ", tensor ", quote(index_.with_schema().schema[tensor].name), ": ", why));
}

uint64_t encoded_size(const Index& index) {
  Buffer<uint8_t> written;
  write_index(index, written);
  uint64_t size = kHeaderBytes + written.size() + kFooterBytes;
  for (const Segment& segment : index.segments) size += segment.stored_size;
  return size;
}

Patch open_patch(std::shared_ptr<const Blob> blob, std::string label) {
  return Patch(std::make_shared<Container>(std::move(blob), std::move(label)));
}

Patch share_schema(const Patch& patch, const Patch& other) {
  const Index& own = patch.container().index();
  const Index& shared = other.container().index().with_schema();
  if (own.schema != shared.schema || own.ties != shared.ties) return patch;
  std::shared_ptr<const Index> like = other.container().index().like;
  if (!like) like = {std::make_shared<Patch>(other), &shared};
  return Patch(std::make_shared<Container>(patch.container(), std::move(like)));
}

void write_header(const Sink& sink) {
  Buffer<uint8_t> header(as_bytes(kSignature));
  WireWriter(header).fixed(kFormatVersion);
  sink(header);
}

void write_tail(const Index& index, const Sink& sink) {
  Buffer<uint8_t> tail;
  write_index(index, tail);
  WireWriter out(tail);
  out.fixed<uint64_t>(tail.size());
  out.fixed(crc::of(tail));
  sink(tail);
}

Sink::Copy SegmentWriter::place(const Segment& segment, ByteView bytes) {
  ++next_;
  if (bytes.empty()) return [] {};
  segments_.push_back(segment);
  return sink_.place(bytes);
}

void SegmentWriter::add(size_t number, const Cell& cell, Coding coding, ByteView bytes) {
  const Segment segment = {cell, coding, 0, static_cast<uint32_t>(bytes.size()), check_of(bytes)};
  std::unique_lock lock(mutex_);
  const auto unlocked = [&](const auto& work) {
    lock.unlock();
    work();
    lock.lock();
  };
  wait_until(advanced_, lock, [&] { return number == next_ || early_bytes_ < kMaxEarlyBytes; });
  Sink::Copy own = [] {};
  if (number == next_) {
    own = place(segment, bytes);
  } else {
    Buffer<uint8_t> kept = spare_.take();
    early_bytes_ += bytes.size();
    unlocked([&] { std::ranges::copy(bytes, kept.reset(bytes.size()).begin()); });
    waiting_.emplace(number, Early{segment, std::move(kept)});
  }
  while (auto ready = waiting_.extract(next_)) {
    Early& early = placed_.emplace_back(std::move(ready.mapped()));
    early.copy = place(early.segment, early.bytes);
  }
  advanced_.notify_all();
  unlocked(own);
  while (!placed_.empty()) {
    Early early = std::move(placed_.front());
    placed_.pop_front();
    unlocked(early.copy);
    early_bytes_ -= early.bytes.size();
    spare_.give_back(std::move(early.bytes));
    advanced_.notify_all();
  }
}

}  // namespace weightpulse
