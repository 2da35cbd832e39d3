#include "stream/subscribe/untrained.h"

#include "base/text.h"
#include "checkpoint/config_check.h"
#include "stream/format/untrained.h"

namespace weightpulse {
namespace {

Schema own_untrained(SyncedFolder& folder, const SyncedFolder::Note& note, const Record& wanted,
                     const Schema& held, const Schema& published) {
  const SideFiles own = read_config(folder.path());
  const SideFiles& coming = folder.files(wanted).side_files;
  const SideFiles& files = coming.contains(kConfigName) ? coming : own;
  // The stream's config speaks for the folder's tensors only if it is of the same kind.
  if (!own.empty() && !is_same_kind(own, files)) return {};
  Schema untrained = list_untrained(held, published, files);
  if (note.stream.empty()) return untrained;
  // Any other tensor came from the stream, which has dropped it.
  std::erase_if(untrained,
                [&](const TensorInfo& tensor) { return !note.untrained.contains(tensor.name); });
  return untrained;
}

}  // namespace

UntrainedTensors::UntrainedTensors(SyncedFolder& folder, const SyncedFolder::Note& note,
                                   const Record& wanted, std::unique_ptr<CheckpointFiles> held) {
  const StreamContext& context = folder.context();
  if (held && is_schema_of(wanted, held->schema())) held.reset();
  if (!held && !wanted.untrained) return;
  const Schema published = read_schema(context, wanted);
  const Schema before = held ? held->schema() : Schema();
  if (held) held->show_only(own_untrained(folder, note, wanted, before, published));
  const bool has_own = held && !held->schema().empty();
  if (wanted.untrained && (!has_own || untrained_content(scan(*held, context.execution())) !=
                                           wanted.untrained->content)) {
    anchor_ = read_untrained(context, *wanted.untrained);
    source_ = std::make_unique<PatchedSource>(nullptr, std::span(&*anchor_, 1));
    displaces_any_ = has_own && note.stream.empty();
  } else if (has_own) {
    source_ = std::move(held);
  }
  for (const TensorInfo& tensor : tensors()) {
    if (find_tensor(published, tensor.name))
      throw CorruptData(concat("tensor ", quote(tensor.name), " is both trained and untrained"));
  }
  displaces_any_ = displaces_any_ || std::ranges::any_of(note.untrained, [&](const auto& name) {
                     return find_tensor(before, name) && !find_tensor(published, name) &&
                            !find_tensor(tensors(), name);
                   });
}

ProvedSource UntrainedTensors::proved(const Execution& execution) const {
  if (anchor_)
    return {*source_, prover(static_cast<const PatchedSource&>(*source_), nullptr, execution)};
  return {*source_, [&](const CellWriter& write) {
            scan(*source_, execution, "writing",
                 [&](const Cell& cell, ByteView bytes) { write(cell, bytes, nullptr); });
          }};
}

}  // namespace weightpulse
