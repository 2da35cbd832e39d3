#include "stream/rebuilt.h"

#include "base/text.h"

namespace weightpulse {

void check_rebuilt(const std::optional<Digest>& found, const Version& version) {
  if (found != version.digest)
    throw CorruptData(concat("version ", version.sequence, " does not rebuild to its digest"));
}

Rebuilt::Rebuilt(Navigator& navigator, const Version& wanted, const Source* base,
                 const std::optional<Digest>& held)
    : base_(base) {
  const std::vector<Patch> patches = navigator.fetch(held, wanted);
  if (!patches.empty()) patched_ = std::make_unique<PatchedSource>(base, patches);
}

SpooledVersion::SpooledVersion(Navigator& navigator, const Version& wanted,
                               const SpooledVersion* earlier, const Execution& execution)
    : digest_(wanted.digest) {
  const Rebuilt rebuilt(navigator, wanted, earlier,
                        earlier != nullptr ? std::optional(earlier->digest_) : std::nullopt);
  schema_ = rebuilt.source().schema();
  ties_ = rebuilt.source().ties();
  for (size_t t = 0; t < schema_.size(); ++t) {
    offsets_.push_back(ties_[t] == t ? bytes_.size() : offsets_[ties_[t]]);
    if (ties_[t] == t) bytes_.grow(schema_[t].bytes());
  }
  const auto keep = [&](const Cell& cell, ByteView bytes) {
    bytes_.write(offsets_[cell.tensor] + cell.offset, bytes);
  };
  check_rebuilt(scan(rebuilt.source(), execution, "rebuilding", keep), wanted);
}

std::unique_ptr<Source::Reader> SpooledVersion::reader() const {
  return std::make_unique<CopyingReader>([this](const Cell& cell, MutableByteView out) {
    bytes_.read(offsets_[cell.tensor] + cell.offset, out);
  });
}

}  // namespace weightpulse
