#include <weightpulse/patch.h>

#include "base/pages.h"
#include "base/text.h"
#include "patch/encode.h"
#include "patch/replay.h"
#include "tensor/memory_source.h"

namespace weightpulse {
namespace {

Patch encode_in_memory(const Source* before, const Weights& after, const DiffOptions& options) {
  auto rope = std::make_shared<Rope>();
  write_patch(before, CastSource(MemorySource(after), options.cast), options.codec,
              options.execution, rope->sink());
  return open_patch(std::move(rope), "the patch");
}

}  // namespace

std::string_view to_string(Codec codec) {
  return codec == Codec::kRelative ? "relative" : "absolute";
}

Codec parse_codec(std::string_view name) {
  for (const Codec codec : {Codec::kRelative, Codec::kAbsolute}) {
    if (name == to_string(codec)) return codec;
  }
  throw InvalidArgument(concat("unknown codec ", quote(name), "; use relative or absolute"));
}

Patch diff(const Weights& before, const Weights& after, const DiffOptions& options) {
  const MemorySource old(before);
  return encode_in_memory(&old, after, options);
}

Patch anchor(const Weights& weights, const DiffOptions& options) {
  return encode_in_memory(nullptr, weights, options);
}

Patch Patch::from_bytes(Bytes bytes) {
  Patch patch = open_patch(std::make_shared<Spool>(std::move(bytes)), "the patch");
  patch.container().check_segments();
  return patch;
}

Patch Patch::open(const std::filesystem::path& path) {
  return open_patch(std::make_shared<File>(File::open(local_path(path))), concat(path));
}

bool Patch::is_patch_file(const std::filesystem::path& path) {
  const fs::path local = local_path(path);
  return !is_folder(local) && Container::has_signature(File::open(local));
}

Codec Patch::codec() const { return container_->index().codec; }
std::optional<Digest> Patch::base() const { return container_->index().base; }
Digest Patch::target() const { return container_->index().target; }
const std::vector<TensorInfo>& Patch::tensors() const { return container_->index().schema; }
uint64_t Patch::changed() const { return container_->index().changed; }
uint64_t Patch::dense_bytes() const { return untied_bytes(tensors(), container_->index().ties); }
const Blob& Patch::blob() const { return container_->blob(); }

uint64_t Patch::tensor_bytes(size_t index) const {
  if (index >= tensors().size()) throw InvalidArgument(concat("the patch has no tensor ", index));
  uint64_t total = 0;
  for (const Segment& segment : container_->index().segments_of(index)) {
    if (segment.range.tensor == index) total += segment.stored_size;
  }
  return total;
}

uint64_t Patch::elements() const { return untied_elements(tensors(), container_->index().ties); }

void Patch::verify(const Execution& execution) const {
  if (base()) {
    container_->check_segments();
  } else {
    PatchedSource(nullptr, {this, 1}).prove(execution, "verifying");
  }
}

}  // namespace weightpulse
