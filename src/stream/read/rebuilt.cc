#include "stream/read/rebuilt.h"

#include "base/text.h"

namespace weightpulse {

void check_rebuilt(const std::optional<Digest>& found, const Version& version) {
  if (found != version.digest)
    throw CorruptData(concat("version ", version.sequence, " does not rebuild to its digest"));
}

Rebuilt::Rebuilt(RouteFinder& routes, const Version& wanted, const Source* base,
                 const std::optional<Digest>& held)
    : base_(base) {
  const std::vector<Patch> patches = routes.fetch(held, wanted);
  if (!patches.empty()) patched_ = std::make_unique<PatchedSource>(base, patches);
}

SpooledVersion::SpooledVersion(RouteFinder& routes, const Version& wanted,
                               const SpooledVersion* earlier, const Execution& execution)
    : digest_(wanted.digest) {
  const Rebuilt rebuilt(routes, wanted, earlier,
                        earlier != nullptr ? std::optional(earlier->digest_) : std::nullopt);
  check_rebuilt(add(rebuilt.source(), execution, "rebuilding"), wanted);
  finish();
}

}  // namespace weightpulse
