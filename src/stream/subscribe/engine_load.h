#pragma once

#include <weightpulse/engine.h>

#include "patch/replay.h"
#include "stream/subscribe/folder.h"
#include "tensor/ranges.h"

namespace weightpulse {

/// A version, as far as it can be known without its bytes.
struct VersionManifest {
  Version version;
  Schema schema;
  std::vector<uint64_t> crcs;
};

/// What an engine has to load to go from the version that it holds to another.
struct EngineLoad {
  Execution execution;
  std::function<bool(const std::string&)> wants;
  std::shared_ptr<const VersionManifest> held;  ///< Null if it needs every tensor whole.
  VersionManifest target;
  Verified verified = Verified::kPatches;
  std::optional<Chain> changes;           ///< Absolute patches from `held`.
  std::unique_ptr<const Source> weights;  ///< All of the target, if that is at hand.
  std::vector<TensorInfo> tensors;
  std::map<size_t, TensorChanges> sparse;
  std::unique_ptr<PathLock> lease;  ///< Keeps a host copy from being patched under `weights`.

  /// Starts again, towards `wanted`. Throws SchemaMismatch.
  void start(const StreamContext& context, const Record& wanted,
             const std::shared_ptr<const VersionManifest>& from);
  /// Takes the route to the target, which gives `weights` if it starts with an anchor.
  void take_patches(const std::vector<Patch>& patches);
  /// Lists the tensors, and decodes or proves each now, so that none fails during the pause.
  void select();
  /// Reads tensors whole, showing them to any `visit`, and proves each against the digest.
  void prove(const std::vector<Range>& ranges,
             const std::function<void(const Cell&, ByteView)>& visit = {}) const;
  TensorChanges whole(size_t t) const;
  /// Throws NotFound.
  size_t find(std::string_view name) const;
};

/// What the engine holds, given the version that was last committed.
using HeldOutline =
    std::function<std::shared_ptr<const VersionManifest>(const std::optional<Version>&)>;

/// The holder for an engine that takes absolute patches straight from the stream. It fills `load`.
std::unique_ptr<Holder> direct_holder(const StreamContext& context, EngineLoad& load,
                                      HeldOutline held);

}  // namespace weightpulse
