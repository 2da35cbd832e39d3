#include "placed/memory.h"

#include <map>

#include "kernels/crc.h"
#include "patch/scatter.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// Hashes one lane. Sums of these hashes agree for the same values in any order, and hardly ever
/// otherwise.
uint64_t scramble(const uint8_t* lane, unsigned width) {
  uint64_t bits = 0;
  std::memcpy(&bits, lane, width);
  bits = (bits + 1) * 0x9E3779B97F4A7C15;
  return (bits ^ bits >> 32) * 0xD6E8FEB86659FD93;
}

uint64_t imbalance_of(ByteView old, const Changes& changes, Buffer<uint32_t>& lanes) {
  const unsigned width = changes.width();
  changes.positions(lanes.reset(changes.count()));
  uint64_t sum = 0;
  for (size_t i = 0; i < changes.count(); ++i)
    sum += scramble(&old[size_t{lanes[i]} * width], width) -
           scramble(&changes.values()[i * width], width);
  return sum;
}

}  // namespace

/// Finds what an update source changes in one cell after another. It belongs to one thread.
class PlacedMemory::Stager {
 public:
  /// Called with a piece, its old bytes, its remainders, and its changes or null.
  using Visit = std::function<void(const Piece&, ByteView, Remainders, const Changes*)>;

  Stager(const PlacedMemory& memory, const UpdateSource& update_source)
      : memory_(memory),
        update_source_(update_source),
        reader_(update_source.source != nullptr ? update_source.source->reader() : nullptr) {
    if (update_source.chain != nullptr) replayer_.emplace(*update_source.chain);
  }

  void run(size_t number, const Visit& visit) {
    const Cell& cell = memory_.cells_[number];
    const std::vector<Piece>& pieces = memory_.pieces_[number];
    scratch_.resize(std::max(scratch_.size(), pieces.size()));
    olds_.clear();
    for (const Piece& piece : pieces) olds_.push_back(piece.slice.read(scratch_[olds_.size()]));

    ByteView fresh;
    if (reader_) {
      fresh = read_source(cell);
    } else if (replayer_ && update_source_.chain->touches(cell)) {
      const bool is_whole = pieces.size() == 1 && olds_.front().size() == cell.size;
      const ByteView old = is_whole ? olds_.front() : assemble(cell, pieces);
      const CellReplayer::Result result = replayer_->run(cell, old);
      if (is_whole && result.changes != nullptr) {
        visit(pieces.front(), old, result.remainders, result.changes);
        return;
      }
      if (result.changes != nullptr) result.changes->write_to(cell_.data());
      fresh = result.bytes;
    }
    for (size_t i = 0; i < pieces.size(); ++i) compare(cell, pieces[i], olds_[i], fresh, visit);
  }

 private:
  ByteView read_source(const Cell& cell) {
    const std::optional<size_t> t = update_source_.find_in_source(memory_.schema_[cell.tensor]);
    return t ? reader_->read({*t, cell.offset, cell.size}) : ByteView();
  }

  /// The cell, with zeros where other ranks hold it.
  ByteView assemble(const Cell& cell, const std::vector<Piece>& pieces) {
    std::ranges::fill(cell_.reset(cell.size), 0);
    for (size_t i = 0; i < pieces.size(); ++i) pieces[i].slice.put_into(cell, cell_, olds_[i]);
    return cell_;
  }

  void compare(const Cell& cell, const Piece& piece, ByteView old, ByteView fresh_cell,
               const Visit& visit) {
    const StridedSlice& slice = piece.slice;
    if (fresh_cell.empty()) {
      const uint64_t remainder = slice.remainder(old);
      visit(piece, old, {remainder, remainder}, nullptr);
      return;
    }
    const ByteView fresh = slice.take_from(cell, fresh_cell, fresh_);
    Remainders remainders =
        comparer_.run(old, {fresh.data(), fresh.size()},
                      traits(memory_.schema_[cell.tensor].dtype).lane_bytes, changes_);
    if (!slice.is_dense_in_tensor()) remainders = {slice.remainder(old), slice.remainder(fresh)};
    visit(piece, old, remainders, &changes_);
  }

  const PlacedMemory& memory_;
  UpdateSource update_source_;
  std::unique_ptr<Source::Reader> reader_;
  std::optional<CellReplayer> replayer_;
  std::vector<Buffer<uint8_t>> scratch_;
  std::vector<ByteView> olds_;
  Buffer<uint8_t> cell_;
  Buffer<uint8_t> fresh_;
  Comparer comparer_;
  Changes changes_;
};

PlacedMemory::PlacedMemory(Schema schema, std::vector<HeldBox> parts)
    : schema_(std::move(schema)), parts_(std::move(parts)) {
  std::map<std::pair<size_t, uint64_t>, std::vector<Piece>> by_cell;
  for (size_t p = 0; p < parts_.size(); ++p) {
    const size_t t = parts_[p].tensor;
    for (const StridedSlice& slice :
         slices_of(parts_[p].box, schema_[t], parts_[p].box.device.get())) {
      cut_into_cells(slice, [&](uint64_t cell, const StridedSlice& piece) {
        by_cell[{t, cell * kCellBytes}].push_back({p, piece});
      });
    }
  }
  for (auto& [place, pieces] : by_cell) {
    const auto [t, offset] = place;
    cells_.push_back({t, offset, std::min<size_t>(kCellBytes, schema_[t].bytes() - offset)});
    pieces_.push_back(std::move(pieces));
  }
}

std::optional<size_t> PlacedMemory::partly_held() const {
  for (size_t i = 0; i < cells_.size(); ++i) {
    std::map<uint64_t, size_t> first_of_tile;
    uint64_t bytes = 0;
    for (const Piece& piece : pieces_[i]) {
      if (first_of_tile.try_emplace(parts_[piece.part].tile, piece.part).first->second ==
          piece.part)
        bytes += piece.slice.bytes();
    }
    if (bytes != cells_[i].size) return cells_[i].tensor;
  }
  return std::nullopt;
}

Staged PlacedMemory::stage(const UpdateSource& update_source, const Execution& execution,
                           Purpose purpose) const {
  Staged staged = {update_source, Extents(parts_.size()), Extents(parts_.size()), {}};
  std::atomic<uint64_t> imbalance = 0;
  std::mutex mutex;
  const auto add_sums = [&](size_t i, const Piece& piece, Remainders sums) {
    const uint64_t rest =
        schema_[cells_[i].tensor].bytes() - piece.slice.end() * piece.slice.memory.width;
    sums = {crc::join(sums.before, 0, rest), crc::join(sums.after, 0, rest)};
    const std::scoped_lock lock(mutex);
    staged.before[piece.part] ^= sums.before;
    staged.after[piece.part] ^= sums.after;
  };
  const auto slices_of = [&](size_t i) {
    std::vector<HeldSlice> slices;
    for (const Piece& piece : pieces_[i])
      slices.push_back({piece.slice, !parts_[piece.part].is_tied});
    return slices;
  };
  // A GPU would keep whole cells of a source, so only the host finds edits that outlive the source.
  staged.on_gpus = GpuReplay(
      update_source, {schema_, cells_, slices_of}, execution,
      purpose == Purpose::kWrite ? GpuReplay::Purpose::kWrite : GpuReplay::Purpose::kSurvey);
  for_each_cell(cells_, execution, "verifying", [&] {
    return [&, stager = Stager(*this, update_source),
            lanes = Buffer<uint32_t>()](size_t i) mutable {
      if (const GpuReplay::Done* done = staged.on_gpus.find(i)) {
        for (size_t p = 0; p < pieces_[i].size(); ++p)
          add_sums(i, pieces_[i][p], done->remainders[p]);
        return;
      }
      Staged::Write write = {i, {}};
      size_t footprint = 0;
      size_t held = 0;
      stager.run(i, [&](const Piece& piece, ByteView old, Remainders sums, const Changes* changes) {
        const bool writes = changes != nullptr && !parts_[piece.part].is_tied;
        const bool keeps = writes && purpose != Purpose::kSurvey;
        write.edits.push_back(keeps ? Edit(old, *changes) : Edit());
        footprint += writes ? changes->footprint() : 0;
        held += old.size();
        if (writes && !keeps) imbalance += imbalance_of(old, *changes, lanes);
        add_sums(i, piece, sums);
      });
      if (purpose != Purpose::kOutlive && footprint > held / 4) write.edits.clear();
      const std::scoped_lock lock(mutex);
      if (footprint != 0) staged.writes.push_back(std::move(write));
    };
  });
  std::ranges::sort(staged.writes, {}, &Staged::Write::cell);
  staged.is_shuffled = purpose == Purpose::kSurvey && !staged.writes.empty() && imbalance == 0;
  return staged;
}

Bytes PlacedMemory::preview(const UpdateSource& update_source, size_t tensor) const {
  Bytes bytes(schema_[tensor].bytes());
  Stager stager(*this, update_source);
  for (const Cell& cell : std::ranges::equal_range(cells_, tensor, {}, &Cell::tensor)) {
    stager.run(&cell - cells_.data(), [&](const Piece& /*piece*/, ByteView old, Remainders /*sums*/,
                                          const Changes* changes) {
      std::ranges::copy(old, &bytes[cell.offset]);
      if (changes != nullptr) changes->write_to(&bytes[cell.offset]);
    });
  }
  return bytes;
}

void PlacedMemory::write(const Staged& staged, const Execution& execution) const {
  const InterruptScope uninterrupted({});
  const unsigned threads = threads_for(execution, staged.writes.size() * kCellBytes);
  std::vector<Scatter> scatters(threads);
  std::vector<std::optional<Stager>> stagers(threads);
  parallel_for(staged.writes.size(), threads, [&](size_t index, unsigned thread) {
    const Staged::Write& write = staged.writes[index];
    const auto put = [&](const Piece& piece, const Edit& edit) {
      scatters[thread].add(piece.slice, parts_[piece.part].box.data, edit);
    };
    for (size_t i = 0; i < write.edits.size(); ++i) put(pieces_[write.cell][i], write.edits[i]);
    if (!write.edits.empty()) return;
    if (!stagers[thread]) stagers[thread].emplace(*this, staged.update_source);
    stagers[thread]->run(write.cell, [&](const Piece& piece, ByteView old, Remainders /*sums*/,
                                         const Changes* changes) {
      if (changes != nullptr && !parts_[piece.part].is_tied) put(piece, Edit(old, *changes));
    });
  });
  for (Scatter& scatter : scatters) scatter.flush();
  staged.on_gpus.write();
}

}  // namespace weightpulse
