#pragma once

#include "codec/changes.h"

namespace weightpulse {

/// Decoded changes to memory on GPUs. The changes wait on the GPU or in pinned memory until they
/// are written. Writing takes one wait for each GPU, and allocates nothing.
class GpuEdits {
 public:
  /// The changes to one region, which lies in one cell.
  struct Entry {
    size_t number;    ///< The number of the cell.
    uint32_t offset;  ///< Where the region starts in the cell.
    std::shared_ptr<Gpu> holder;
    gpu::Region to;
    /// If `list.room` is 0, `list.data` holds all of the region's new bytes, row after row.
    gpu::ChangeList list;
    uint32_t count;      ///< The number of changes in the list.
    gpu::Memory memory;  ///< The allocation that holds `list.data`.
    bool is_pinned = false;

    bool is_whole() const { return list.room == 0; }
    uint32_t bytes() const { return is_whole() ? held_bytes(to) : list.bytes(); }
    /// Brings the changes to the host. Their lanes count from the start of the region.
    void read(GpuQueue& queue, Changes& out) const;
  };

  void add(Entry entry) { entries_.push_back(std::move(entry)); }
  bool empty() const { return entries_.empty(); }
  /// Puts the entries in the order of their cells, which the calls below need.
  void sort();
  std::span<const Entry> entries() const { return entries_; }
  std::span<const Entry> of(size_t number) const;

  /// Sends the GPUs all that they need for `write` and `swap`.
  void get_ready();
  void write() const { scatter(false); }
  /// Writes the new bits and keeps the old ones, so that a second call undoes the first. All the
  /// entries must be lists on the GPU.
  void swap() { scatter(true); }

 private:
  /// Tasks that start together, after any `pinned` bytes are copied to `window` on the GPU.
  struct Wave {
    const uint8_t* pinned = nullptr;
    size_t size = 0;
    uint8_t* window = nullptr;
    std::span<gpu::ScatterTask> lists = {};
    std::span<gpu::CopyTask> wholes = {};
  };
  struct Schedule {
    gpu::Memory memory;
    std::vector<Wave> waves;
  };

  static Schedule schedule(GpuContext& context, const std::vector<const Entry*>& entries);
  void scatter(bool swap) const;

  std::vector<Entry> entries_;
  std::vector<Gpu*> holders_;
  std::map<GpuContext*, Schedule> schedules_;
};

}  // namespace weightpulse
