#pragma once

#include "stream/format/draft.h"

// The attachment with the tensors of a release that the trainer never loaded.
namespace weightpulse {

/// The `content` of the attachment whose tensors have this digest.
std::string untrained_content(const Digest& digest);
/// Stores the anchor `draft` with the objects of version `number`.
Attachment attach_untrained(const StreamContext& context, const Draft& draft, uint64_t number);
/// Downloads the anchor. Throws NotFound or CorruptData.
Patch read_untrained(const StreamContext& context, const Attachment& attachment);

}  // namespace weightpulse
