#pragma once

#include "patch/replay.h"
#include "stream/read/route_finder.h"
#include "tensor/spooled_source.h"

namespace weightpulse {

/// A version of a stream that is rebuilt a cell at a time whenever it is read. The caller must
/// check the digest of the bytes that it reads.
class Rebuilt {
 public:
  /// `base`, if given, holds weights with the digest `held`, and must outlive this object.
  Rebuilt(RouteFinder& routes, const Version& wanted, const Source* base = nullptr,
          const std::optional<Digest>& held = {});

  const Source& source() const { return patched_ ? *patched_ : *base_; }

 private:
  const Source* base_;
  std::unique_ptr<PatchedSource> patched_;
};

/// A proved copy of a version in a temporary file, which is cheap to read again.
class SpooledVersion final : public SpooledSource {
 public:
  /// Starts from `earlier` if that is cheaper than an anchor.
  SpooledVersion(RouteFinder& routes, const Version& wanted, const SpooledVersion* earlier,
                 const Execution& execution);
  const Digest& digest() const { return digest_; }

 private:
  Digest digest_;
};

/// Throws CorruptData unless rebuilt weights had the digest of their version.
void check_rebuilt(const std::optional<Digest>& found, const Version& version);

}  // namespace weightpulse
