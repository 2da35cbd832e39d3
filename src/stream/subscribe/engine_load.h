#pragma once

#include <weightpulse/engine.h>

#include "patch/replay.h"
#include "stream/subscribe/folder.h"
#include "tensor/ranges.h"

namespace weightpulse {

/// What is known of a version without its bytes: the tensors and their CRCs.
struct VersionManifest {
  Version version;
  Schema schema;
  std::vector<uint64_t> crcs;
};

/// What an engine has to load to go from the version that it holds to another.
struct EngineLoad {
  Execution execution;
  std::function<bool(const std::string&)> wants;
  /// The engine's version. Null if the engine needs every tensor whole.
  std::shared_ptr<const VersionManifest> held;
  VersionManifest target;
  Verified verified = Verified::kPatches;
  std::optional<Chain> changes;           ///< Absolute patches from `held`.
  std::unique_ptr<const Source> weights;  ///< The target's whole tensors, if they are available.
  std::vector<TensorInfo> tensors;
  std::map<size_t, TensorChanges> sparse;
  /// Stops other ranks from patching the host copy that `weights` reads.
  std::unique_ptr<PathLock> lease;

  /// Resets the load, to go from `from` to `wanted`. Throws SchemaMismatch.
  void start(const StreamContext& context, const Record& wanted,
             const std::shared_ptr<const VersionManifest>& from);
  /// Sets `changes` to the route's patches, and `weights` too if the route starts with an anchor.
  void take_patches(const std::vector<Patch>& patches);
  /// Lists the tensors to load, and decodes or proves each now, so that none fails in the pause.
  void select();
  /// Reads whole tensors and proves each against the target's CRC. Any `visit` sees each cell.
  void prove(const std::vector<Range>& ranges,
             const std::function<void(const Cell&, ByteView)>& visit = {}) const;
  TensorChanges whole(size_t t) const;
  /// The index of a tensor in the target's schema. Throws NotFound.
  size_t find(std::string_view name) const;
};

/// Returns the manifest of what the engine holds, given the version that was last committed.
using HeldManifest =
    std::function<std::shared_ptr<const VersionManifest>(const std::optional<Version>&)>;

/// The holder for an engine that takes absolute patches straight from the stream. It fills `load`.
std::unique_ptr<Holder> direct_holder(const StreamContext& context, EngineLoad& load,
                                      HeldManifest held);

}  // namespace weightpulse
