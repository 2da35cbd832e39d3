#include <sys/mman.h>
#include <unistd.h>
#include <weightpulse/error.h>

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "block.h"
#include "controls.h"

namespace weightpulse::gpu::runtime {
namespace {

constexpr int kGpus = 2;
constexpr int kPinned = -1;
constexpr int kElsewhere = -2;

struct Block {
  int gpu;
  size_t size;
  uint8_t* pages;  ///< It ends where these do, and a page that is never open follows.
  size_t mapped;
};

struct Queue {
  std::deque<std::function<void()>> waiting;
  uint64_t started = 0;

  uint64_t end() const { return started + waiting.size(); }
  void run_up_to(uint64_t point) {
    while (started < point) {
      const std::function<void()> work = std::move(waiting.front());
      waiting.pop_front();
      ++started;
      work();
    }
  }
};

struct Point {
  int gpu;
  Queue* queue;
  uint64_t end;
};

struct Machine {
  /// Held while a queue runs, whose work may call again.
  std::recursive_mutex mutex;
  std::map<uint8_t*, Block, std::less<>> blocks;
  std::map<std::pair<int, Stream>, Queue> queues;
  std::deque<char> streams;
  StandInCounters counters = {};
};

Machine& machine() {
  static auto& one = *new Machine;
  return one;
}

thread_local int current = kElsewhere;
thread_local StandInCalls calls = {};

void require(bool holds, const char* broken) {
  if (holds) return;
  std::fprintf(stderr, "the stand-in GPU was misused: %s\n", broken);
  std::abort();
}

int own_gpu() {
  require(current != kElsewhere, "a call had no Scope");
  return current;
}

int place_of(const void* address, size_t size) {
  const auto* start = static_cast<const uint8_t*>(address);
  auto found = machine().blocks.upper_bound(start);
  if (found == machine().blocks.begin()) return kElsewhere;
  --found;
  return start + size <= found->first + found->second.size ? found->second.gpu : kElsewhere;
}

uint8_t* map_block(int gpu, size_t size, bool has_garbage) {
  const auto page = static_cast<size_t>(::getpagesize());
  const size_t mapped = (size + page - 1) / page * page;
  void* start = ::mmap(nullptr, mapped + page, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(start != MAP_FAILED, "it was asked for more than the host has");
  ::madvise(start, mapped, MADV_HUGEPAGE);  // Fewer pages open and close sooner.
  auto* pages = static_cast<uint8_t*>(start);
  uint8_t* data = pages + mapped - size;
  if (has_garbage) std::memset(data, 0xA5, size);
  const size_t open = gpu == kPinned ? mapped : 0;
  ::mprotect(pages + open, mapped + page - open, PROT_NONE);
  machine().blocks[data] = {gpu, size, pages, mapped};
  return data;
}

Block unmap_block(uint8_t* data) {
  const Block block = machine().blocks.at(data);
  machine().blocks.erase(data);
  ::munmap(block.pages, block.mapped + ::getpagesize());
  return block;
}

uint8_t* allocate_counted(int gpu, size_t size) {
  const std::scoped_lock lock(machine().mutex);
  size = (size + 15) / 16 * 16;
  StandInCounters& counters = machine().counters;
  const bool fails =
      ++counters.allocations >= counters.failing_allocation && counters.failing_allocation != 0;
  if (fails || (gpu != kPinned && counters.most_held != 0 &&
                counters.held + static_cast<int64_t>(size) > counters.most_held))
    throw OutOfMemory("the GPU could not allocate " + std::to_string(size) +
                      " bytes: out of memory");
  (gpu == kPinned ? counters.pinned : counters.held) += static_cast<int64_t>(size);
  counters.peak = std::max(counters.peak, counters.held);
  return map_block(gpu, size, true);
}

void protect(int gpu, int access) {
  for (const auto& [data, block] : machine().blocks) {
    if (block.gpu == gpu) ::mprotect(block.pages, block.mapped, access);
  }
}

void enqueue(Stream stream, std::function<void()> work) {
  const std::scoped_lock lock(machine().mutex);
  machine().queues[{own_gpu(), stream}].waiting.push_back(std::move(work));
}

void free_counted(int place, uint8_t* data) {
  const std::scoped_lock lock(machine().mutex);
  const Block block = unmap_block(data);
  require(block.gpu == place, "memory was freed as another kind");
  StandInCounters& counters = machine().counters;
  (place == kPinned ? counters.pinned : counters.held) -= static_cast<int64_t>(block.size);
}

}  // namespace

int count() { return std::getenv("STAND_IN_ALONE") != nullptr ? 1 : kGpus; }

Scope::Scope(int index) {
  static int numbers[] = {0, 1};
  outer_ = current != kElsewhere ? &numbers[current] : nullptr;
  current = index;
}

Scope::~Scope() { current = outer_ != nullptr ? *static_cast<int*>(outer_) : kElsewhere; }

std::string name(int /*index*/) { return "a stand-in on the CPU"; }

Stream make_stream() {
  const std::scoped_lock lock(machine().mutex);
  return &machine().streams.emplace_back();
}

void* record(Stream stream) {
  const std::scoped_lock lock(machine().mutex);
  Queue& queue = machine().queues[{own_gpu(), stream}];
  return new Point{own_gpu(), &queue, queue.end()};
}

void follow(Stream stream, void* event) {
  const Point point = *static_cast<Point*>(event);
  require(point.gpu == own_gpu(), "a stream followed another GPU's event");
  enqueue(stream, [point] { point.queue->run_up_to(point.end); });
}

void free_event(int /*index*/, void* event) noexcept { delete static_cast<Point*>(event); }

uint8_t* allocate(Stream /*stream*/, size_t size) { return allocate_counted(own_gpu(), size); }
uint8_t* allocate_pinned(size_t size) { return allocate_counted(kPinned, size); }
void free(int index, Stream /*stream*/, uint8_t* data) noexcept { free_counted(index, data); }
void free_pinned(int /*index*/, uint8_t* data, size_t /*size*/) noexcept {
  free_counted(kPinned, data);
}

void enqueue_kernel(Stream stream, std::function<void()> work) {
  ++calls.launches;
  enqueue(stream, std::move(work));
}

void copy(Stream stream, void* to, const void* from, size_t size) {
  const std::scoped_lock lock(machine().mutex);
  const bool is_upward = place_of(to, size) == own_gpu();
  require(place_of(is_upward ? to : from, size) == own_gpu() &&
              place_of(is_upward ? from : to, size) == kPinned,
          "a copy was not between this GPU and pinned memory");
  StandInCounters& counters = machine().counters;
  // The first copy is of the CRC's tables, so a flipped bit there makes a GPU that sums wrongly.
  const bool is_spoilt = counters.to_gpu == 0 && std::getenv("STAND_IN_FAULTY") != nullptr;
  (is_upward ? counters.to_gpu : counters.to_host) += static_cast<int64_t>(size);
  calls.to_host += is_upward ? 0 : static_cast<int64_t>(size);
  ++calls.copies;
  enqueue(stream, [=] {
    std::memcpy(to, from, size);
    if (is_spoilt) static_cast<uint8_t*>(to)[8] ^= 1;
  });
}

void wait(Stream stream) {
  const std::scoped_lock lock(machine().mutex);
  ++calls.waits;
  const int gpu = own_gpu();
  Queue& queue = machine().queues[{gpu, stream}];
  if (queue.waiting.empty()) return;
  protect(gpu, PROT_READ | PROT_WRITE);
  queue.run_up_to(queue.end());
  protect(gpu, PROT_NONE);
}

}  // namespace weightpulse::gpu::runtime

namespace runtime = weightpulse::gpu::runtime;

StandInCounters* stand_in_counters() { return &runtime::machine().counters; }

StandInCalls* stand_in_calls() { return &runtime::calls; }

void stand_in_before_each_phase(void (*work)(void*), void* argument) {
  const std::scoped_lock lock(runtime::machine().mutex);
  weightpulse::gpu::before_each_phase = {work, argument};
}

uint8_t* stand_in_allocate(int gpu, size_t size) {
  const std::scoped_lock lock(runtime::machine().mutex);
  return runtime::map_block(gpu, size, false);
}

void stand_in_free(uint8_t* data) {
  const std::scoped_lock lock(runtime::machine().mutex);
  runtime::unmap_block(data);
}

void stand_in_enqueue(int gpu, void* stream, void (*work)(void*), void* argument) {
  const runtime::Scope scope(gpu);
  runtime::enqueue(stream, [=] { work(argument); });
}

void stand_in_synchronize(int gpu, void* stream) {
  const runtime::Scope scope(gpu);
  runtime::wait(stream);
}
