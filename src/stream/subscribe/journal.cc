#include "stream/subscribe/journal.h"

#include "base/mapped_file.h"
#include "base/text.h"
#include "checkpoint/gguf.h"
#include "checkpoint/save.h"
#include "patch/replay.h"

namespace weightpulse {
namespace {

/// Writes only the pages of `file` in which `fresh` differs from `old`. Both start at `offset`.
void write_changed_pages(const File& file, uint64_t offset, ByteView old, ByteView fresh) {
  size_t start = 0;
  for (size_t at = 0; at < old.size();) {
    const size_t size = std::min(kPageBytes - (offset + at) % kPageBytes, old.size() - at);
    const bool is_same = std::ranges::equal(old.subspan(at, size), fresh.subspan(at, size));
    if (is_same) file.write(offset + start, fresh.subspan(start, at - start));
    at += size;
    if (is_same) start = at;
  }
  file.write(offset + start, fresh.subspan(start));
  if (old.size() >= kCellBytes / 4) file.write_back(offset, old.size());
}

struct Replayed {
  Digest before;
  Digest after;
};

/// Replays `journal` over `files`. Writes the result only if given `targets`, which are the same
/// files opened for writing.
Replayed replay_journal(const CheckpointFiles& files, const Patch& journal,
                        const std::vector<File>& targets, const Execution& execution) {
  const Chain chain({&journal, 1});
  const std::vector<Cell> cells = cells_of(files.schema(), files.ties());
  std::vector<uint64_t> before(cells.size());
  std::vector<uint64_t> after(cells.size());
  for_each_cell(cells, execution, targets.empty() ? "verifying" : "writing", [&] {
    return [&, reader = files.reader(), replayer = CellReplayer(chain)](size_t i) mutable {
      const ByteView old = reader->read(cells[i]);
      const CellReplayer::Result result = replayer.run(cells[i], old);
      before[i] = result.remainders.before;
      after[i] = result.remainders.after;
      if (targets.empty() || !result.touched) return;
      const auto place = files.place_of(cells[i].tensor);
      const ByteView fresh = replayer.bytes_of(result);
      place.second.check_fits(cells[i].offset, fresh);
      place.second.for_each_stretch(
          cells[i].offset, old.size(), [&](uint64_t offset, size_t skip, size_t size) {
            write_changed_pages(targets[place.first], offset, old.subspan(skip, size),
                                fresh.subspan(skip, size));
          });
    };
  });
  const auto digest = [&](const std::vector<uint64_t>& remainders) {
    return digest_of(files.schema(), tensor_crcs(files.schema(), files.ties(), remainders));
  };
  return {digest(before), digest(after)};
}

/// Opens the same file that was read. Throws FilesChanged if its path now leads to another file.
File reopen_to_write(const CheckpointFiles& files, size_t number) {
  File file = File::open_to_write(files.file(number).path());
  if (file.stamp().identity != files.stamps()[number].identity) throw FilesChanged(file.path());
  return file;
}

}  // namespace

bool can_write_in_place(const CheckpointFiles& files) {
  size_t stored = 0;
  for (size_t i = 0; i < files.plan().files.size(); ++i) {
    if (!is_sole_name(files.file(i).path())) return false;
    stored += files.plan().files[i].header.tensors.size();
  }
  return stored + files.omitted().size() == files.schema().size();
}

PendingFile write_changes(const Source& base, const std::vector<Patch>& patches,
                          const fs::path& path, const Execution& execution, Edits* edits) {
  const PatchedSource patched(&base, patches);
  PendingFile file(path);
  try {
    const Index index =
        write_patch(&base, patched, Codec::kAbsolute, execution, sink_into(file), edits);
    const std::optional<Digest> needed = patches.front().base();
    if ((needed && index.base != needed) || index.target != patches.back().target())
      throw CorruptData(concat(path.parent_path(), " changed while it was read"));
  } catch (const CorruptData&) {
    patched.prove(execution, "verifying");  // Tells wrong weights from a wrong patch.
    throw;
  }
  file.close();
  return file;
}

void write_in_place(const CheckpointFiles& files, const fs::path& path,
                    const Execution& execution) {
  const InterruptScope uninterrupted({});
  const Patch journal = Patch::open(path);
  std::vector<File> targets;
  targets.reserve(files.plan().files.size());
  for (size_t i = 0; i < files.plan().files.size(); ++i)
    targets.push_back(reopen_to_write(files, i));
  if (!can_write_in_place(files)) throw FilesChanged(files.path());
  mark_unfinished(files, true);
  if (replay_journal(files, journal, targets, {execution.threads}).after != journal.target())
    throw FilesChanged(files.path());
  for (const File& file : targets) file.sync();
  mark_unfinished(files, false);
  remove_file(path);
  check_not_replaced(files);
}

std::optional<Digest> unfinished_target(const CheckpointFiles& files, const fs::path& path,
                                        const Execution& execution) {
  try {
    const Patch journal = Patch::open(path);
    if (!can_write_in_place(files) || journal.tensors() != files.schema()) return std::nullopt;
    const Replayed found = replay_journal(files, journal, {}, execution);
    const bool has_begun = found.before != journal.base() || files.is_unfinished();
    return has_begun && found.after == journal.target() ? std::optional(found.after) : std::nullopt;
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return std::nullopt;
  }
}

void mark_unfinished(const CheckpointFiles& files, bool is_unfinished) {
  const Bytes no_mark(kUnfinishedMark.size());
  // A split GGUF model loads only through its first file, but any safetensors file loads alone.
  for (size_t i = 0; i < (files.is_gguf() ? 1 : files.plan().files.size()); ++i) {
    const File file = reopen_to_write(files, i);
    if (files.is_gguf()) {
      file.write(0, as_bytes(is_unfinished ? kUnfinishedGgufMagic : kGgufMagic));
    } else {
      file.write(kUnfinishedMarkOffset, is_unfinished ? as_bytes(kUnfinishedMark) : no_mark);
    }
    file.sync();
  }
}

void check_not_replaced(const CheckpointFiles& files) {
  for (size_t i = 0; i < files.stamps().size(); ++i) {
    const FileStamp& opened = files.stamps()[i];
    const std::optional<FileStamp> now = stamp_of(files.file(i).path());
    if (!now || now->identity != opened.identity || now->size != opened.size)
      throw FilesChanged(files.file(i).path());
  }
}

}  // namespace weightpulse
