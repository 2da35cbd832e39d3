#include "tensor/spooled_source.h"

#include "base/text.h"

namespace weightpulse {

Digest SpooledSource::add(const Source& more, const Execution& execution, std::string_view stage) {
  std::vector<uint64_t> offsets;
  for (const TensorInfo& tensor : more.schema()) {
    const size_t first = more.ties()[offsets.size()];
    const bool is_tied = first != offsets.size();
    offsets.push_back(is_tied ? offsets[first] : bytes_.size());
    if (!is_tied) bytes_.grow(tensor.bytes());
    if (!added_.try_emplace(tensor.name, tensor, offsets.back()).second)
      throw InvalidArgument(concat("the name ", quote(tensor.name), " appears twice"));
  }
  return scan(more, execution, stage, [&](const Cell& cell, ByteView bytes) {
    bytes_.write(offsets[cell.tensor] + cell.offset, bytes);
  });
}

void SpooledSource::finish() {
  std::map<uint64_t, size_t> first_at;
  for (auto& [name, entry] : std::exchange(added_, {})) {
    auto& [tensor, offset] = entry;
    const size_t t = schema_.size();
    ties_.push_back(tensor.bytes() == 0 ? t : first_at.try_emplace(offset, t).first->second);
    offsets_.push_back(offset);
    schema_.push_back(std::move(tensor));
  }
}

std::unique_ptr<Source::Reader> SpooledSource::reader() const {
  return std::make_unique<CopyingReader>([this](const Cell& cell, MutableByteView out) {
    bytes_.read(offsets_[cell.tensor] + cell.offset, out);
  });
}

}  // namespace weightpulse
