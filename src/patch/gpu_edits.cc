#include "patch/gpu_edits.h"

#include <deque>

namespace weightpulse {

static_assert(gpu::ChangeList::kBlockLanes == kernels::kBlockLanes);

void GpuEdits::Entry::read(GpuQueue& queue, Changes& out) const {
  ByteView all(list.data, bytes());
  if (!is_pinned) {
    queue.begin(GpuQueue::room_for<uint8_t>(bytes()));
    const MutableByteView near = queue.place<uint8_t>(bytes()).on_host;
    const auto fetch = [&](size_t at, size_t size) { queue.copy(&near[at], &all[at], size); };
    // Only the used part of a list is copied.
    fetch(0, is_whole() ? bytes() : list.positions_at() + count * sizeof(uint16_t));
    if (!is_whole()) fetch(list.values_at(), size_t{count} * list.width);
    queue.wait();
    all = near;
  }
  out.reset(list.width);
  for (size_t block = 0, done = 0, lane = 0; block < list.blocks; ++block) {
    const kernels::Found found = out.open_block(kernels::kBlockLanes);
    size_t here = 0;
    if (is_whole()) {
      for (; lane < std::min<size_t>((block + 1) * kernels::kBlockLanes, to.extent / list.width);
           ++lane) {
        if (lane * list.width % to.pitch < to.row) found.at[here++] = lane % kernels::kBlockLanes;
      }
    } else {
      here = load<uint32_t>(&all[block * sizeof(uint32_t)]) - done;
      std::memcpy(found.at, all.data() + list.positions_at() + done * sizeof(uint16_t),
                  here * sizeof(uint16_t));
    }
    std::copy_n(all.data() + (is_whole() ? 0 : list.values_at()) + done * list.width,
                here * list.width, found.values);
    out.close_block(here);
    done += here;
  }
}

void GpuEdits::sort() { std::ranges::sort(entries_, {}, &Entry::number); }

std::span<const GpuEdits::Entry> GpuEdits::of(size_t number) const {
  return std::ranges::equal_range(entries_, number, {}, &Entry::number);
}

void GpuEdits::get_ready() {
  std::map<GpuContext*, std::vector<const Entry*>> by_gpu;
  for (const Entry& entry : entries_) {
    by_gpu[&entry.holder->context()].push_back(&entry);
    if (std::ranges::count(holders_, entry.holder.get()) == 0)
      holders_.push_back(entry.holder.get());
  }
  for (const auto& [context, entries] : by_gpu) schedules_[context] = schedule(*context, entries);
}

/// Makes a wave for each slab of pinned memory. Entries that are already on the GPU are spread over
/// those waves, so that writing them overlaps with copying the next slab to the GPU.
GpuEdits::Schedule GpuEdits::schedule(GpuContext& context,
                                      const std::vector<const Entry*>& entries) {
  std::vector<Wave> waves;
  std::vector<std::vector<const Entry*>> members;
  std::map<const uint8_t*, size_t> wave_of_slab;
  size_t window_size = 0;
  for (const Entry* entry : entries) {
    if (!entry->is_pinned) continue;
    const uint8_t* slab = entry->memory.get();
    const size_t w = wave_of_slab.try_emplace(slab, waves.size()).first->second;
    if (w == waves.size()) waves.push_back({slab});
    members.resize(waves.size());
    members[w].push_back(entry);
    waves[w].size = std::max<size_t>(waves[w].size, entry->list.data - slab + entry->bytes());
    window_size = std::max(window_size, GpuQueue::room_for<uint8_t>(waves[w].size));
  }
  waves.resize(std::max<size_t>(waves.size(), 1));
  members.resize(waves.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    if (!entries[i]->is_pinned) members[i % waves.size()].push_back(entries[i]);
  }

  const size_t wholes = std::ranges::count_if(entries, &Entry::is_whole);
  const size_t lists_size = GpuQueue::room_for<gpu::ScatterTask>(entries.size() - wholes);
  const size_t tasks_size = lists_size + GpuQueue::room_for<gpu::CopyTask>(wholes);
  GpuQueue queue(context);
  queue.begin(tasks_size);
  gpu::Memory memory = queue.allocate(tasks_size + window_size * std::min<size_t>(waves.size(), 2));
  const auto lists = queue.place<gpu::ScatterTask>(entries.size() - wholes).on_host;
  const auto copies = queue.place<gpu::CopyTask>(wholes).on_host;
  size_t next_list = 0;
  size_t next_copy = 0;
  for (size_t w = 0; w < waves.size(); ++w) {
    Wave& wave = waves[w];
    wave.window = memory.get() + tasks_size + w % 2 * window_size;
    const size_t first_list = next_list;
    const size_t first_copy = next_copy;
    for (const Entry* entry : members[w]) {
      gpu::ChangeList list = entry->list;
      if (entry->is_pinned) list.data = wave.window + (list.data - wave.pinned);
      if (entry->is_whole()) {
        copies[next_copy++] = {flat_region(list.data, entry->bytes()), without_gaps(entry->to)};
      } else {
        lists[next_list++] = {entry->to, list};
      }
    }
    wave.lists = {reinterpret_cast<gpu::ScatterTask*>(memory.get()) + first_list,
                  next_list - first_list};
    wave.wholes = {reinterpret_cast<gpu::CopyTask*>(memory.get() + lists_size) + first_copy,
                   next_copy - first_copy};
  }
  queue.copy(memory.get(), lists.data(), tasks_size);
  queue.wait();
  return {std::move(memory), std::move(waves)};
}

void GpuEdits::scatter(bool swap) const {
  GpuAccess access;
  for (Gpu* holder : holders_) access.add(*holder);
  // Each GPU has two queues, which take turns as the two windows do.
  std::deque<GpuQueue> queues;
  for (const auto& [context, schedule] : schedules_) {
    const std::array turns = {&queues.emplace_back(*context, access),
                              &queues.emplace_back(*context)};
    if (schedule.waves.size() > 1) turns[1]->follow(access);
    for (size_t w = 0; w < schedule.waves.size(); ++w) {
      const Wave& wave = schedule.waves[w];
      turns[w % 2]->copy(wave.window, wave.pinned, wave.size);
      turns[w % 2]->run(wave.lists, swap);
      turns[w % 2]->run(wave.wholes);
    }
  }
  for (size_t q = 0; q < queues.size(); q += 2) queues[q].wait_with({&queues[q + 1]});
}

}  // namespace weightpulse
