#include "stream/format/untrained.h"

#include "base/text.h"
#include "stream/format/download.h"

namespace weightpulse {

std::string untrained_content(const Digest& digest) { return digest.hex().substr(0, 32); }

Attachment attach_untrained(const StreamContext& context, const Draft& draft, uint64_t number) {
  return {draft.upload.send(context.store(), number), untrained_content(draft.summary.digest)};
}

Patch read_untrained(const StreamContext& context, const Attachment& attachment) {
  const std::string label = context.label(attachment.object.key);
  Patch anchor = open_patch(download(context, attachment.object), label);
  if (anchor.base() || untrained_content(anchor.target()) != attachment.content)
    throw CorruptData(concat(label, " is not the anchor that its record names"));
  return anchor;
}

}  // namespace weightpulse
