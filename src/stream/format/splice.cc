#include "stream/format/splice.h"

#include "base/compress.h"

namespace weightpulse {
namespace {

constexpr uint64_t kMaxListBytes = 64 << 20;
constexpr uint64_t kMaxSpliceBytes = 1 << 30;

class Spliced final : public Blob {
 public:
  explicit Spliced(std::vector<std::shared_ptr<const Blob>> objects)
      : objects_(std::move(objects)) {
    if (objects_.front()->size() > kMaxSpliceBytes)
      throw CorruptData("its list of parts is too large");
    const Bytes first = objects_.front()->read_all();
    WireReader in(first);
    const Buffer<uint8_t> list = read_packed(in, kMaxListBytes);
    std::vector<uint64_t> used(objects_.size());
    used.front() = first.size() - in.rest().size();
    for (WireReader runs(list); !runs.rest().empty();) {
      const uint64_t object = runs.varint();
      const uint64_t size = runs.varint();
      if (object >= objects_.size() || size == 0 || size > objects_[object]->size() - used[object])
        throw CorruptData("a run lies outside its parts");
      runs_.push_back({size_, object, used[object]});
      used[object] += size;
      size_ += size;
    }
  }

  uint64_t size() const override { return size_; }

  void read(uint64_t offset, MutableByteView out) const override {
    check_range(offset, out.size(), size_);
    for (auto next = std::ranges::upper_bound(runs_, offset, {}, &Placed::start); !out.empty();
         ++next) {
      const Placed& run = *std::prev(next);
      const size_t count =
          std::min<uint64_t>(out.size(), (next != runs_.end() ? next->start : size_) - offset);
      objects_[run.object]->read(run.offset + offset - run.start, out.first(count));
      out = out.subspan(count);
      offset += count;
    }
  }

 private:
  struct Placed {
    uint64_t start;
    size_t object;
    uint64_t offset;
  };
  std::vector<std::shared_ptr<const Blob>> objects_;
  std::vector<Placed> runs_;
  uint64_t size_ = 0;
};

}  // namespace

void write_splice(const Index& index, std::span<const Run> runs, const Sink& sink) {
  Buffer<uint8_t> own;
  Buffer<uint8_t> list;
  WireWriter out(list);
  const auto list_run = [&](size_t object, uint64_t size) {
    out.varint(object);
    out.varint(size);
  };
  const Sink keep = Sink::serial([&](ByteView bytes) {
    own.append(bytes);
    list_run(0, bytes.size());
  });
  write_header(keep);
  for (const Run& run : runs) list_run(run.part + 1, run.size);
  write_tail(index, keep);
  Buffer<uint8_t> packed;
  write_packed(list, packed);
  sink(packed);
  sink(own);
}

std::shared_ptr<const Blob> open_splice(std::vector<std::shared_ptr<const Blob>> objects) {
  return std::make_shared<Spliced>(std::move(objects));
}

}  // namespace weightpulse
