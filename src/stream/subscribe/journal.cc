#include "stream/subscribe/journal.h"

#include "base/mapped_file.h"
#include "base/text.h"
#include "checkpoint/gguf.h"
#include "patch/replay.h"

namespace weightpulse {
namespace {

/// Writes the pages of `file` in which `fresh` differs from `old`. Those lie at `offset`.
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

/// Writes the result only if there are `targets`, which are `files` opened for that.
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

void carry_out(const CheckpointFiles& files, const fs::path& path, const Execution& execution) {
  const InterruptScope uninterrupted({});
  const Patch journal = Patch::open(path);
  std::vector<File> targets;
  targets.reserve(files.plan().files.size());
  for (size_t i = 0; i < files.plan().files.size(); ++i)
    targets.push_back(File::open_to_write(files.file(i).path()));
  if (files.is_gguf()) mark_gguf(files, kUnfinishedGgufMagic);
  if (replay_journal(files, journal, targets, {execution.threads}).after != journal.target())
    throw IoError(concat("something else wrote to ", files.path(), " during an update in place"));
  for (const File& file : targets) file.sync();
  if (files.is_gguf()) mark_gguf(files, kGgufMagic);
  remove_file(path);
}

/// Whether the files are on their way from the journal's base to its target.
bool is_under_way(const CheckpointFiles& files, const fs::path& path, const Execution& execution) {
  try {
    const Patch journal = Patch::open(path);
    if (!can_write_in_place(files) || journal.tensors() != files.schema()) return false;
    const Replayed found = replay_journal(files, journal, {}, execution);
    return (found.before != journal.base() || files.is_unfinished()) &&
           found.after == journal.target();
  } catch (const Error& error) {
    if (!is_bad_data(error)) throw;
    return false;
  }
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
  uint64_t size = 0;
  const Sink sink = [&](ByteView bytes) {
    file.write(std::exchange(size, size + bytes.size()), bytes);
  };
  try {
    const Index index = write_patch(&base, patched, Codec::kAbsolute, execution, sink, edits);
    const std::optional<Digest> needed = patches.front().base();
    if ((needed && index.base != needed) || index.target != patches.back().target())
      throw CorruptData(concat(path.parent_path(), " changed while it was read"));
  } catch (const CorruptData&) {
    patched.prove(execution, "verifying");  // It tells wrong weights from a wrong patch.
    throw;
  }
  file.close();
  return file;
}

fs::path journal_path(const fs::path& folder) { return folder / ".weightpulse.journal"; }

void write_in_place(const CheckpointFiles& files, PendingFile& journal,
                    const Execution& execution) {
  journal.replace();
  carry_out(files, journal.path(), execution);
}

void finish_writing(const CheckpointFiles& files, const fs::path& folder,
                    const FileWriting& writing, const Execution& execution) {
  const fs::path path = journal_path(folder);
  if (!is_present(path)) return;
  if (is_under_way(files, path, execution)) {
    writing.before();
    carry_out(files, path, execution);
  } else {
    remove_file(path);
  }
}

void mark_gguf(const CheckpointFiles& files, std::string_view magic) {
  const File first = File::open_to_write(files.file(0).path());
  first.write(0, as_bytes(magic));
  first.sync();
}

}  // namespace weightpulse
