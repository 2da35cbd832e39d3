#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/scan.h>
#include <weightpulse/error.h>

#include <algorithm>
#include <mutex>

#include "cuda/passes.h"
#include "launch.h"

namespace weightpulse::gpu {

/// What a batch may hold.
inline constexpr size_t kMaxTasks = 4096;
inline constexpr size_t kMaxWords = kBatchBytes / kWordBytes;
inline constexpr size_t kMaxChanges = kStagingBytes / 8;

/// The fixed buffers that a GPU and the host each have, and copy between.
struct Staging {
  Task tasks[kMaxTasks];
  Task kept_tasks[kMaxTasks];
  /// A batch's keys and then its values, or whatever else is on its way.
  alignas(256) uint8_t bytes[kStagingBytes];

  uint32_t* keys() { return as<uint32_t>(bytes); }
  uint8_t* values() { return bytes + kStagingBytes / 2; }
};

/// A GPU's fixed buffers. A running total has one entry more than what it sums.
struct Workspace {
  Staging staging;
  alignas(256) CrcTables crc;
  alignas(256) uint32_t counts[kPlanes * kMaxWords + 1];
  alignas(256) uint64_t terms[kMaxChanges + 1];
  alignas(256) uint8_t for_scans[1 << 20];
};

struct Xor {
  constexpr uint64_t operator()(uint64_t a, uint64_t b) const { return a ^ b; }
};

namespace {

/// Gives tasks their places in the lists, for as long as they fit.
struct Lists {
  uint32_t changes = 0;
  uint32_t value_bytes = 0;

  bool add(Task& task) {
    if (changes + task.count > kMaxChanges) return false;
    task.first_change = changes;
    task.first_value = value_bytes;
    changes += task.count;
    value_bytes += (task.count * task.width + 3) / 4 * 4;
    return true;
  }
};

class ThrustBackend final : public Backend {
 public:
  ThrustBackend(int index, void (*make_room)()) : index_(index), make_room_(make_room) {
    const runtime::Scope scope(index_);
    name_ = runtime::name(index_);
    own_stream_ = runtime::make_stream();
    near_memory_ = allocate(sizeof(Staging), true);
    far_memory_ = allocate(sizeof(Workspace), false);
    near_ = as<Staging>(near_memory_.get());
    far_ = as<Workspace>(far_memory_.get());
    as<CrcTables>(near_->bytes)->compute();
    runtime::copy(&far_->crc, near_->bytes, sizeof(CrcTables), own_stream_);
    runtime::synchronize(own_stream_);
  }

  std::string name() const override { return name_; }
  Stream own_stream() const override { return own_stream_; }

  std::shared_ptr<uint8_t> allocate(size_t size, bool is_pinned) override {
    const runtime::Scope scope(index_);
    std::shared_ptr<uint8_t> memory(
        is_pinned ? runtime::allocate_pinned(size) : allocate_on_gpu(size),
        [index = index_, is_pinned, stream = own_stream_](uint8_t* data) {
          runtime::release(index, data, is_pinned, stream);
        });
    runtime::synchronize(own_stream_);
    return memory;
  }

  void wait(Stream stream) override {
    const runtime::Scope scope(index_);
    runtime::synchronize(stream);
  }

  void read(Stream stream, const Region& from, uint8_t* out) override {
    const Turn turn(*this, stream);
    if (!from.is_dense) for_each(chunks_of(from), Copy{from, staged(from.size)});
    copy(near_->bytes, from.is_dense ? from.data + from.skip : far_->staging.bytes, from.size);
    runtime::synchronize(stream);
    std::copy_n(near_->bytes, from.size, out);
  }

  void write(Stream stream, const Region& to, const uint8_t* bytes) override {
    const Turn turn(*this, stream);
    std::copy_n(bytes, to.size, near_->bytes);
    copy(to.is_dense ? to.data + to.skip : far_->staging.bytes, near_->bytes, to.size);
    if (!to.is_dense) for_each(chunks_of(to), Copy{staged(to.size), to});
    runtime::synchronize(stream);
  }

  void put(Stream stream, uint8_t* data, unsigned width, std::span<const int64_t> positions,
           ByteView values) override {
    const Turn turn(*this, stream);
    uint8_t* lists = far_->staging.bytes;
    std::ranges::copy(positions, as<int64_t>(near_->bytes));
    std::ranges::copy(values, near_->bytes + positions.size_bytes());
    copy(lists, near_->bytes, positions.size_bytes() + values.size());
    for_each(positions.size(),
             Put{data, width, as<int64_t>(lists), lists + positions.size_bytes()});
    runtime::synchronize(stream);
  }

  size_t fill(Stream stream, std::span<Item> items) override {
    const Turn turn(*this, stream);
    const Batch batch = start(items);
    send_tasks(batch);
    for_each(batch.words * Fill::kChunksPerWord, Fill{batch});
    runtime::synchronize(stream);
    return batch.task_count;
  }

  size_t compare(Stream stream, std::span<Item> items, Kept* kept) override {
    const Turn turn(*this, stream);
    Batch batch = start(items);
    bring_pinned(batch);
    send_tasks(batch);
    if (batch.planes == kPlanes) for_each(batch.task_count, ChooseRule{batch});
    survey(batch);
    receive_tasks(batch);

    Lists lists;
    uint32_t listed_words = 0;
    const uint32_t surveyed = std::exchange(batch.task_count, 0);
    for (Task& task : std::span(near_->tasks, surveyed)) {
      if (task.count > most_listed(task.held.size / task.width)) {
        task.outcome = Outcome::kTooDense;
        task.count = 0;
      }
      if (!lists.add(task)) break;
      ++batch.task_count;
      listed_words += words_of(task);
    }
    if (lists.changes != 0) {
      keep(batch, lists, items, kept);
      send_tasks(batch);
      for_each(listed_words, List{batch});
      copy(near_->keys(), batch.keys, 4 * lists.changes);
      copy(near_->values(), batch.values, lists.value_bytes);
      conclude(batch, lists);
      receive_tasks(batch);
    }
    for (size_t t = 0; t < batch.task_count; ++t) {
      const Task& task = near_->tasks[t];
      const uint32_t* keys = near_->keys() + task.first_change;
      const uint8_t* values = near_->values() + task.first_value;
      items[t] = {task, {keys, keys + task.count}, {values, values + task.count * task.width}};
    }
    return batch.task_count;
  }

  size_t locate(Stream stream, std::span<Item> items, Kept* kept) override {
    const Turn turn(*this, stream);
    Lists lists;
    size_t fitting = 0;
    for (Item& item : items.first(start(items).task_count)) {
      item.task.count = item.keys.size();
      if (!lists.add(item.task)) break;
      std::ranges::copy(item.keys, near_->keys() + item.task.first_change);
      std::ranges::copy(item.values, near_->values() + item.task.first_value);
      ++fitting;
    }
    Batch batch = start(items.first(fitting));
    send_tasks(batch);
    survey(batch);
    if (lists.changes != 0) {
      keep(batch, lists, items, kept);
      copy(batch.keys, near_->keys(), 4 * lists.changes);
      copy(batch.values, near_->values(), lists.value_bytes);
      for_each(lists.changes, Locate{batch});
      conclude(batch, lists);
    }
    receive_tasks(batch);
    for (size_t t = 0; t < fitting; ++t) items[t].task = near_->tasks[t];
    return fitting;
  }

  // It needs none of the fixed buffers, so a pause does not queue behind another thread's pass.
  void scatter(Stream stream, std::span<const Kept> all, bool swap) override {
    const runtime::Scope scope(index_);
    for (const Kept& kept : all) {
      const Batch batch = {.tasks = as<Task>(kept.memory.get()),
                           .task_count = static_cast<uint32_t>(kept.tasks.size()),
                           .kept_positions = kept.positions,
                           .kept_values = kept.values};
      for_each(stream, kept.count, ScatterKept{batch, swap});
    }
    runtime::synchronize(stream);
  }

 private:
  /// One thread's use of the fixed buffers.
  class Turn {
   public:
    Turn(ThrustBackend& backend, Stream stream)
        : lock_(backend.mutex_), scope_(backend.index_), stream_(stream) {
      backend.stream_ = stream;
    }
    /// After a failure, work may still be queued that uses them.
    ~Turn() {
      try {
        if (std::uncaught_exceptions() != 0) runtime::synchronize(stream_);
        // NOLINTNEXTLINE(bugprone-empty-catch): the first failure is the one to tell.
      } catch (const Error&) {
      }
    }

   private:
    std::scoped_lock<std::mutex> lock_;
    runtime::Scope scope_;
    Stream stream_;
  };

  uint8_t* allocate_on_gpu(size_t size) const {
    try {
      return runtime::allocate(size, own_stream_);
    } catch (const IoError&) {
      make_room_();
      return runtime::allocate(size, own_stream_);
    }
  }

  static uint32_t chunks_of(const Region& region) {
    return (region.size + kChunkBytes - 1) / kChunkBytes;
  }
  Region staged(uint32_t size) const {
    return {.data = far_->staging.bytes, .size = size, .is_dense = true};
  }

  void copy(void* to, const void* from, size_t size) const {
    runtime::copy(to, from, size, stream_);
  }
  template <typename Functor>
  static void for_each(Stream stream, uint32_t count, const Functor& functor) {
    runtime::launch(stream, {}, [=](const auto& policy) {
      thrust::for_each_n(policy, thrust::counting_iterator<uint32_t>(0), count, functor);
    });
  }
  template <typename Functor>
  void for_each(uint32_t count, const Functor& functor) const {
    for_each(stream_, count, functor);
  }
  /// Turns `count` values into the totals before each, and after the last.
  template <typename T, typename Add>
  void accumulate(T* values, uint32_t count, Add add) const {
    runtime::launch(stream_, far_->for_scans, [=](const auto& policy) {
      thrust::exclusive_scan(policy, values, values + count + 1, values, T{0}, add);
    });
  }

  /// Lays out the first items, on the host.
  Batch start(std::span<const Item> items) const {
    Batch batch = {.tasks = far_->staging.tasks,
                   .planes = kFirstClass,
                   .crc = &far_->crc,
                   .counts = far_->counts,
                   .terms = far_->terms,
                   .keys = far_->staging.keys(),
                   .values = far_->staging.values()};
    for (const Item& item : items.first(std::min(items.size(), kMaxTasks))) {
      if (batch.words + words_of(item.task) > kMaxWords) break;
      Task& task = near_->tasks[batch.task_count++] = item.task;
      task.first_word = batch.words;
      batch.words += words_of(task);
      if (task.listing == Listing::kSteps) batch.planes = kPlanes;
    }
    return batch;
  }

  void send_tasks(const Batch& batch) const {
    copy(batch.tasks, near_->tasks, batch.task_count * sizeof(Task));
  }
  void receive_tasks(const Batch& batch) const {
    copy(near_->tasks, batch.tasks, batch.task_count * sizeof(Task));
    runtime::synchronize(stream_);
  }

  /// Threads that each read a word of their own would crawl across the bus, so it comes in bulk.
  void bring_pinned(const Batch& batch) {
    for (Task& task : std::span(near_->tasks, batch.task_count)) {
      if (!task.is_pinned) continue;
      if (window_words_ < batch.words) {
        window_words_ = 0;
        window_.reset();
        window_ = allocate(size_t{batch.words} * kWordBytes, false);
        window_words_ = batch.words;
      }
      uint8_t* place = window_.get() + size_t{task.first_word} * kWordBytes;
      copy(place, std::exchange(task.held.data, place), task.held.size);
    }
  }

  void survey(const Batch& batch) const {
    for_each(batch.words, Survey{batch});
    accumulate(batch.counts, batch.planes * batch.words, thrust::plus<uint32_t>());
    accumulate(batch.terms, batch.words, Xor());
    for_each(batch.task_count, Summarise{batch});
  }

  void conclude(const Batch& batch, const Lists& lists) const {
    for_each(lists.changes, HashChange{batch});
    accumulate(batch.terms, lists.changes, Xor());
    for_each(batch.task_count, Conclude{batch});
  }

  void keep(Batch& batch, const Lists& lists, std::span<const Item> items, Kept* kept) {
    if (kept == nullptr) return;
    const size_t table = batch.task_count * sizeof(Task);
    kept->memory = allocate(table + 4 * lists.changes + lists.value_bytes, false);
    kept->count = lists.changes;
    batch.kept_positions = kept->positions = as<uint32_t>(kept->memory.get() + table);
    batch.kept_values = kept->values = as<uint8_t>(kept->positions + lists.changes);
    kept->tasks.assign(near_->tasks, near_->tasks + batch.task_count);
    for (size_t t = 0; t < batch.task_count; ++t) kept->tasks[t].held = items[t].task.held;
    std::ranges::copy(kept->tasks, near_->kept_tasks);
    copy(kept->memory.get(), near_->kept_tasks, table);
  }

  const int index_;
  void (*const make_room_)();
  std::string name_;
  Stream own_stream_ = nullptr;
  std::shared_ptr<uint8_t> near_memory_;
  std::shared_ptr<uint8_t> far_memory_;
  std::mutex mutex_;  ///< Guards the rest.
  Staging* near_ = nullptr;
  Workspace* far_ = nullptr;
  std::shared_ptr<uint8_t> window_;
  uint32_t window_words_ = 0;
  Stream stream_ = nullptr;
};

Backend* open(int index, void (*make_room)()) { return new ThrustBackend(index, make_room); }

}  // namespace
}  // namespace weightpulse::gpu

extern "C" [[gnu::visibility("default")]] const weightpulse::gpu::Plugin weightpulse_plugin_1 = {
    weightpulse::gpu::runtime::count, weightpulse::gpu::open};
