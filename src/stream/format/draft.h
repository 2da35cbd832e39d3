#pragma once

#include <weightpulse/publisher.h>

#include "patch/encode.h"
#include "stream/format/objects.h"

namespace weightpulse {

/// A patch or anchor that is encoded and waits to be stored.
struct Draft {
  /// `write` sends the object's bytes to the sink, and returns the patch's index.
  Draft(const StreamContext& context, int64_t step, const std::function<Index(const Sink&)>& write);
  /// Encodes `after` against `before`, or as an anchor.
  Draft(const StreamContext& context, Codec codec, const Source* before, const Source& after,
        int64_t step);

  /// Stores the draft as the link from version `from`, or from nothing, to version `to`. The object
  /// is named for version `number`, and is pruned with that version.
  StoredLink send(Store& store, uint64_t from, uint64_t to, uint64_t number) const;

  Upload upload;
  Published summary;
  std::optional<Digest> base;
  Bytes tensors;
  std::vector<ObjectRef> parts;  ///< Objects that are stored beforehand.
  std::string metadata;
  std::string start_from;  ///< See Record.
};

}  // namespace weightpulse
