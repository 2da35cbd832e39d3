#include "serve/slot_file.h"

#include <weightpulse/error.h>

#include <map>

#include "base/spool.h"
#include "base/text.h"
#include "stream/format/key_names.h"

namespace weightpulse {
namespace {

// A slot starts with a line of text: a serial number, the key, the chunk's number and its size.
constexpr uint64_t kLabelBytes = 256;
constexpr uint64_t kSlotBytes = key_names::kChunkBytes + 4096;

File open_in(const fs::path& folder, const std::string& file_name) {
  create_folders(folder);
  return file_name.empty() ? File::temporary(folder) : File::open_private(folder / file_name);
}

}  // namespace

class SlotFile::Slot final : public Blob {
 public:
  Slot(SlotFile& owner, uint64_t number, uint64_t size)
      : owner_(owner), number_(number), size_(size) {}
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;
  ~Slot() override {
    const std::scoped_lock lock(owner_.mutex_);
    if (owner_.is_frozen_) return;
    owner_.file_.discard(number_ * kSlotBytes, kSlotBytes);
    owner_.free_.push_back(number_);
  }

  uint64_t size() const override { return size_; }
  void read(uint64_t offset, MutableByteView out) const override {
    check_range(offset, out.size(), size_);
    owner_.file_.read(number_ * kSlotBytes + kLabelBytes + offset, out);
  }

 private:
  SlotFile& owner_;
  uint64_t number_;
  uint64_t size_;
};

SlotFile::SlotFile(const fs::path& folder, const std::string& file_name)
    : file_(open_in(folder, file_name)) {
  if (file_name.empty()) return;
  lock_ = PathLock::try_take(file_.path());
  if (!lock_) throw Conflict(concat("another relay is using the cache ", file_.path()));
}

std::vector<std::pair<SlotFile::Name, SlotFile::Chunk>> SlotFile::recover() {
  std::multimap<uint64_t, std::pair<Name, Chunk>> by_age;
  const uint64_t end = file_.size();
  for (Bytes label(kLabelBytes); slots_ * kSlotBytes + kLabelBytes <= end; ++slots_) {
    file_.read(slots_ * kSlotBytes, label);
    std::vector<std::string_view> words = split(as_text(label), ' ');
    words.resize(4);
    const auto serial = parse_number(words[0]);
    const auto chunk = parse_number(words[2]);
    const auto size = parse_number(words[3]);
    if (!serial || !chunk || !size ||
        *size > std::min(key_names::kChunkBytes, end - slots_ * kSlotBytes - kLabelBytes)) {
      file_.discard(slots_ * kSlotBytes, kSlotBytes);
      free_.push_back(slots_);
      continue;
    }
    by_age.emplace(*serial,
                   std::pair(Name(words[1], *chunk), std::make_shared<Slot>(*this, slots_, *size)));
    serial_ = std::max(serial_, *serial);
  }
  std::vector<std::pair<Name, Chunk>> chunks;
  chunks.reserve(by_age.size());
  for (auto& [serial, chunk] : by_age) chunks.push_back(std::move(chunk));
  return chunks;
}

SlotFile::Chunk SlotFile::add(const Name& name, ByteView bytes) {
  std::unique_lock lock(mutex_);
  if (free_.empty()) free_.push_back(slots_++);
  const uint64_t number = free_.back();
  free_.pop_back();
  std::string label = concat(++serial_, " ", name.first, " ", name.second, " ", bytes.size(), " ");
  lock.unlock();
  auto slot = std::make_shared<Slot>(*this, number, bytes.size());
  // The label comes last, so that a killed relay leaves no half-written chunk.
  file_.write(number * kSlotBytes, Bytes(kLabelBytes));
  file_.write(number * kSlotBytes + kLabelBytes, bytes);
  file_.write(number * kSlotBytes, as_bytes(label));
  return slot;
}

void SlotFile::freeze() {
  const std::scoped_lock lock(mutex_);
  is_frozen_ = true;
}

}  // namespace weightpulse
