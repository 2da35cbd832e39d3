#include "stream/format/draft.h"

#include "stream/format/attachments.h"

namespace weightpulse {
namespace {

Published summary_of(const Index& index, int64_t step, uint64_t bytes) {
  return {.step = step,
          .digest = index.target,
          .is_anchor = !index.base,
          .bytes = bytes,
          .dense_bytes = untied_bytes(index.schema, index.ties),
          .changed = index.changed,
          .elements = untied_elements(index.schema, index.ties)};
}

}  // namespace

Draft::Draft(const StreamContext& context, int64_t step,
             const std::function<Index(const Sink&)>& write)
    : upload(context) {
  const Index index = write(upload.sink());
  upload.finish();
  summary = summary_of(index, step, upload.size());
  base = index.base;
  tensors = encode_attachment(index.schema);
}

Draft::Draft(const StreamContext& context, Codec codec, const Source* before, const Source& after,
             int64_t step)
    : Draft(context, step, [&](const Sink& sink) {
        return write_patch(before, after, codec, context.execution(), sink);
      }) {}

StoredLink Draft::send(Store& store, uint64_t from, uint64_t to, uint64_t number) const {
  const ObjectRef object = upload.send(store, number);
  return {base ? from : 0, to, base, summary.digest, object, parts};
}

}  // namespace weightpulse
