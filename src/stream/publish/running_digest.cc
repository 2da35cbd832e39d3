#include <weightpulse/internal/access.h>

#include "tensor/memory_source.h"

namespace weightpulse {

void RunningDigest::add(const Weights& weights, const Cast& cast) {
  const MemorySource given(weights);
  const CastSource source(given, cast);
  const std::vector<uint64_t> crcs = scan_crcs(source, {});
  for (size_t t = 0; t < crcs.size(); ++t)
    crcs_[source.schema()[t].name] = {source.schema()[t], crcs[t]};
}

Digest RunningDigest::digest() const {
  Schema schema;
  std::vector<uint64_t> crcs;
  for (const auto& [name, entry] : crcs_) {
    schema.push_back(entry.first);
    crcs.push_back(entry.second);
  }
  return digest_of(schema, crcs);
}

}  // namespace weightpulse
