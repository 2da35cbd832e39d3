#include "patch/diff.h"

#include <numeric>

#include "patch/gpu_tasks.h"

namespace weightpulse {
namespace {

[[noreturn]] void throw_torn() {
  throw Conflict("the weights changed while they were being compared");
}

/// The room that the keys and values of a list take in a queue.
size_t listed_room(const GpuEdits::Entry& entry) {
  return GpuQueue::room_for<gpu::ListTask>(1) + GpuQueue::room_for<uint32_t>(entry.count) +
         GpuQueue::room_for<uint8_t>(size_t{entry.count} * entry.list.width);
}

/// Whether the GPU turns the entry into keys and values. Otherwise the host codes the cell, since
/// the host has a pinned snapshot's old bytes anyway, or needs them to try the dense coding.
bool is_coded_from_keys(const GpuEdits::Entry& entry) {
  return !entry.holder->is_pinned() && entry.count * entry.list.width <= entry.to.extent / 2;
}

}  // namespace

/// One thread's share of the host's work.
class Diff::Worker {
 public:
  Worker(Diff& diff, const Source* after, const GpuAccess& access)
      : diff_(diff),
        old_reader_(diff.before_.reader()),
        new_reader_(after != nullptr ? after->reader() : nullptr),
        queues_(access) {}

  /// Compares and codes, or else copies, the cell `fresh`, so the new weights may then change.
  void secure(size_t number, const Cell& fresh) {
    Found& found = diff_.found_[number];
    if (found.stage == Stage::kCounted) {
      const ByteView bytes = new_reader_->read(fresh);
      if (kernels::active().remainder(bytes) != found.remainders.after) throw_torn();
      diff_.edits_.edits[number] = Edit(bytes);
      found.stage = Stage::kCopied;
      return;
    }
    const EncodedSegment segment = compare(number, fresh);
    const std::scoped_lock lock(diff_.coded_mutex_);
    found.stage = Stage::kCoded;
    found.coding = segment.coding;
    found.coded_at = diff_.coded_.size();
    found.coded_size = segment.bytes.size();
    diff_.coded_.append(segment.bytes);
  }

  /// Codes the cells from `first` to `end`.
  void write(size_t first, size_t end, SegmentWriter& writer) {
    list_on_gpus(first, end);
    for (size_t number = first; number < end; ++number) {
      const EncodedSegment segment = code(number);
      writer.add(number, diff_.edits_.cells[number], segment.coding, segment.bytes);
    }
  }

 private:
  struct Keyed {
    const gpu::ListTask* task;
    std::span<const uint32_t> keys;
    ByteView values;
  };

  DType dtype_of(size_t number) const {
    return diff_.before_.schema()[diff_.edits_.cells[number].tensor].dtype;
  }
  Coding coding_of(size_t number) const {
    return sparse_coding(dtype_of(number), diff_.options_.codec);
  }

  EncodedSegment compare(size_t number, const Cell& fresh) {
    const ByteView old = old_reader_->read(diff_.edits_.cells[number]);
    const EncodedSegment segment =
        coder_.encode(old, new_reader_->peek(fresh), dtype_of(number), diff_.options_.codec);
    if (diff_.options_.keeps_edits) diff_.edits_.edits[number] = Edit(old, coder_.changes());
    diff_.found_[number].changed = segment.changed;
    diff_.found_[number].remainders = segment.remainders;
    return segment;
  }

  /// Has the GPUs turn their lists into keys and values, which come to the host in one copy.
  void list_on_gpus(size_t first, size_t end) {
    std::map<GpuContext*, std::vector<const GpuEdits::Entry*>> by_gpu;
    for (size_t number = first; number < end; ++number) {
      for (const GpuEdits::Entry& entry : diff_.edits_.on_gpus.of(number)) {
        if (is_coded_from_keys(entry)) by_gpu[&entry.holder->context()].push_back(&entry);
      }
    }
    keyed_.clear();
    for (const auto& [context, entries] : by_gpu) {
      GpuQueue& queue = queues_[*context];
      size_t room = 0;
      for (const GpuEdits::Entry* entry : entries) room += listed_room(*entry);
      queue.begin(room);
      const Mirrored<gpu::ListTask> tasks = queue.place<gpu::ListTask>(entries.size());
      for (size_t i = 0; i < entries.size(); ++i) {
        const GpuEdits::Entry& entry = *entries[i];
        const auto keys = queue.place<uint32_t>(entry.count);
        const auto values = queue.place<uint8_t>(size_t{entry.count} * entry.list.width);
        const auto exponent_bits =
            static_cast<uint8_t>(traits(dtype_of(entry.number)).exponent_bits);
        tasks.on_host[i] = {
            entry.to.data,       entry.to.extent, listing_of(coding_of(entry.number)),
            {exponent_bits},     entry.list,      keys.on_gpu.data(),
            values.on_gpu.data()};
        keyed_[entry.number] = {&tasks.on_host[i], keys.on_host, values.on_host};
      }
      queue.send(tasks);
      queue.run(tasks.on_gpu);
      queue.receive_all();
    }
    queues_.wait();
  }

  EncodedSegment code(size_t number) {
    const Found& found = diff_.found_[number];
    if (found.stage == Stage::kCoded) {
      diff_.coded_.read(found.coded_at, bytes_.reset(found.coded_size));
      return {found.coding, bytes_};
    }
    if (found.stage == Stage::kListed) return code_listed(diff_.edits_.on_gpus.of(number).front());
    if (found.stage == Stage::kCopied)
      return code_again(number, old_reader_->read(diff_.edits_.cells[number]),
                        diff_.edits_.edits[number].whole());
    return compare(number, diff_.edits_.cells[number]);
  }

  EncodedSegment code_listed(const GpuEdits::Entry& entry) {
    const size_t number = entry.number;
    const Cell& cell = diff_.edits_.cells[number];
    if (const auto found = keyed_.find(number); found != keyed_.end()) {
      const auto& [task, keys, values] = found->second;
      const EncodedSegment segment =
          coder_.encode_listed({task->rule, keys, values}, coding_of(number), dtype_of(number));
      if (!might_be_denser(segment.bytes.size(), cell.size)) return segment;
    }
    GpuQueue queue(entry.holder->context());
    entry.read(queue, changes_);
    const ByteView old = old_reader_->read(cell);
    if (entry.holder->is_pinned()) diff_.edits_.edits[number] = Edit(old, changes_);
    std::ranges::copy(old, bytes_.reset(cell.size).begin());
    changes_.write_to(bytes_.data());
    return code_again(number, old, bytes_);
  }

  /// The host's own comparison must agree with the GPU's.
  EncodedSegment code_again(size_t number, ByteView old, ByteView fresh) {
    const EncodedSegment segment =
        coder_.encode(old, {fresh.data(), fresh.size()}, dtype_of(number), diff_.options_.codec);
    if (segment.remainders.after != diff_.found_[number].remainders.after) throw_torn();
    return segment;
  }

  Diff& diff_;
  std::unique_ptr<Source::Reader> old_reader_;
  std::unique_ptr<Source::Reader> new_reader_;
  GpuQueues queues_;
  std::map<size_t, Keyed> keyed_;
  SegmentCoder coder_;
  Changes changes_;
  Buffer<uint8_t> bytes_;
};

Diff::Diff(const Source& before, Ties ties, Options options)
    : before_(before),
      ties_(std::move(ties)),
      options_(std::move(options)),
      edits_{cells_of(before.schema(), ties_), {}},
      found_(edits_.cells.size()),
      gpu_budget_(kLeastGpuBudget) {
  edits_.edits.resize(edits_.cells.size());
  for (const Cell& cell : edits_.cells) gpu_budget_ += cell.size * 3 / 8;
}

Diff::Given Diff::given(const Source& after, std::span<const size_t> tensors) const {
  Given given = {
      after, tensors.empty() ? edits_.cells : cells_of(after.schema(), after.ties()), {}};
  given.numbers.resize(given.cells.size());
  std::iota(given.numbers.begin(), given.numbers.end(), 0);
  for (size_t i = 0; !tensors.empty() && i < given.cells.size(); ++i) {
    const Cell& cell = given.cells[i];
    const auto first =
        std::ranges::lower_bound(edits_.cells, tensors[cell.tensor], {}, &Cell::tensor);
    given.numbers[i] = first - edits_.cells.begin() + cell.offset / kCellBytes;
  }
  return given;
}

/// A list's room: up to `wanted`, or 0 if copying the cell costs less or the budget is spent.
uint32_t Diff::allot_room(const gpu::CompareTask& task, uint32_t wanted) {
  constexpr uint32_t kSmallList = 64 << 10;
  gpu::ChangeList list = task.list;
  list.room = std::min(wanted, task.held.extent / list.width);
  if (list.bytes() > std::max(task.held.extent, kSmallList) || list.bytes() > gpu_budget_) return 0;
  gpu_budget_ -= list.bytes();
  return list.room;
}

/// Each list first gets the room that it is likely to need. The few cells that turn out to need
/// more are compared again, so there are two waits at most.
void Diff::compare_on_gpus(const Given& after) {
  std::vector<uint32_t> no_counts;
  std::vector<uint32_t>& counts =
      options_.earlier_counts != nullptr ? *options_.earlier_counts : no_counts;
  GpuComparison comparison;
  for (size_t i = 0; i < after.cells.size(); ++i) {
    const GpuCell fresh = after.source.on_gpu(after.cells[i]);
    if (fresh.gpu == nullptr) continue;
    const Cell& cell = edits_.cells[after.numbers[i]];
    const GpuCell old = before_.on_gpu(cell);
    if (old.gpu == nullptr || !old.gpu->is_beside(*fresh.gpu) || fresh.gpu->is_pinned() ||
        old.narrowing != gpu::Narrowing::kNone || !old.pieces.empty())
      continue;
    gpu::CompareTask task = compare_task(flat_region(old.data, cell.size), nullptr,
                                         before_.schema()[cell.tensor].dtype, options_.codec);
    counts.resize(edits_.cells.size());
    const uint32_t likely =
        std::max<uint32_t>(cell.size / 2 / 32, counts[after.numbers[i]] * 3 / 2);
    constexpr uint32_t kSlack = 256;
    task.list.room = allot_room(task, likely + kSlack);
    comparison.add({task, old.gpu, fresh, after.numbers[i]});
    has_used_gpus_ = true;
  }
  for (const bool is_repeat : {false, true}) {
    for (GpuComparison::Item& item : comparison.run()) {
      gpu::CompareTask& task = item.task;
      const size_t number = item.number;
      Found& found = found_[number];
      found = {.stage = task.count == 0                ? Stage::kCoded
                        : task.count <= task.list.room ? Stage::kListed
                                                       : Stage::kCounted,
               .changed = task.changed,
               .remainders = {task.before, task.after}};
      counts[number] = task.count;
      if (found.stage == Stage::kListed) {
        edits_.on_gpus.add({number, 0, item.holder->shared_from_this(), task.held, task.list,
                            task.count, std::move(item.memory)});
      } else if (found.stage == Stage::kCounted && !is_repeat) {
        task.list.room = allot_room(task, task.count);
        if (task.list.room != 0) comparison.add(std::move(item));
      }
    }
  }
}

void Diff::compare(const Source& after, std::span<const size_t> tensors) {
  const Given all = given(after, tensors);
  compare_on_gpus(all);
  Given rest = {after, {}, {}};
  for (size_t i = 0; i < all.cells.size(); ++i) {
    if (found_[all.numbers[i]].stage > Stage::kCounted) continue;
    rest.cells.push_back(all.cells[i]);
    rest.numbers.push_back(all.numbers[i]);
  }
  const GpuAccess none;
  for_each_cell(rest.cells, options_.execution, "comparing", [&] {
    return [&, worker = std::make_unique<Worker>(*this, &after, none)](size_t i) {
      worker->secure(rest.numbers[i], rest.cells[i]);
    };
  });
}

Encoded Diff::compare_and_encode(const Source& after, const Sink& sink) {
  if (is_on_gpus(after)) compare_on_gpus(given(after, {}));
  return write_cells(sink, &after);
}

Encoded Diff::summary() const {
  uint64_t changed = 0;
  std::vector<uint64_t> before;
  std::vector<uint64_t> after;
  for (const Found& found : found_) {
    changed += found.changed;
    before.push_back(found.remainders.before);
    after.push_back(found.remainders.after);
  }
  const Schema& schema = before_.schema();
  return {changed, tensor_crcs(schema, ties_, before), tensor_crcs(schema, ties_, after), {}};
}

/// The first cell of each batch, and then the number of cells. Cells whose keys a GPU makes go in
/// batches that fit a queue's buffer. Cells that the host has yet to code go one at a time.
std::vector<size_t> Diff::batch_starts(unsigned threads) const {
  const size_t most_cells = divide_up(found_.size(), size_t{2} * threads);
  std::vector<size_t> starts;
  size_t room = SIZE_MAX / 2;
  for (size_t number = 0; number < found_.size(); ++number) {
    const std::span<const GpuEdits::Entry> entries = edits_.on_gpus.of(number);
    const bool is_keyed = !entries.empty() && is_coded_from_keys(entries.front());
    const size_t own = is_keyed                                ? listed_room(entries.front())
                       : found_[number].stage == Stage::kCoded ? found_[number].coded_size
                                                               : GpuQueue::kBufferBytes;
    if (room + own > GpuQueue::kBufferBytes / 2 || number - starts.back() == most_cells) {
      starts.push_back(number);
      room = 0;
    }
    room += own;
  }
  starts.push_back(found_.size());
  return starts;
}

Encoded Diff::write_cells(const Sink& sink, const Source* after) {
  edits_.on_gpus.sort();
  GpuAccess access;
  for (const GpuEdits::Entry& entry : edits_.on_gpus.entries()) access.add(*entry.holder);
  const std::vector<Cell>& cells = edits_.cells;
  uint64_t total = 0;
  for (const Cell& cell : cells) total += cell.size;
  Meter meter(options_.execution.progress, after != nullptr ? "comparing" : "coding", total);
  std::vector<std::unique_ptr<Worker>> workers(threads_for(options_.execution, total));
  const std::vector<size_t> starts = batch_starts(workers.size());
  SegmentWriter writer(sink);
  parallel_for(starts.size() - 1, workers.size(), [&](size_t b, unsigned thread) {
    if (!workers[thread]) workers[thread] = std::make_unique<Worker>(*this, after, access);
    workers[thread]->write(starts[b], starts[b + 1], writer);
    for (size_t number = starts[b]; number < starts[b + 1]; ++number) meter.add(cells[number].size);
  });
  workers.clear();

  // The host has taken the changes to a pinned snapshot, and writes those itself.
  GpuEdits staying;
  for (const GpuEdits::Entry& entry : edits_.on_gpus.entries()) {
    if (options_.keeps_edits && !entry.holder->is_pinned()) staying.add(entry);
  }
  edits_.on_gpus = std::move(staying);
  edits_.on_gpus.get_ready();
  Encoded encoded = summary();
  encoded.segments = writer.finish();
  return encoded;
}

}  // namespace weightpulse
