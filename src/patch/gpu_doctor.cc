#include <weightpulse/doctor.h>

#include <deque>
#include <iomanip>
#include <random>

#include "base/clock.h"
#include "base/text.h"
#include "patch/gpu_replay.h"
#include "patch/replay.h"
#include "patch/snapshot.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

/// Synthetic weights before and after a step that changes one byte in 200.
class Specimen {
 public:
  /// Makes a tensor for each width of lane and each coding. Two of them have about `size` bytes.
  explicit Specimen(uint64_t size) {
    std::mt19937_64 random(1);
    const uint64_t rows = size / kRowBytes + 1;
    for (const TensorInfo& info : {TensorInfo{"a", DType::kBF16, {rows, kRowBytes / 2}},
                                   {"b", DType::kF32, {rows, kRowBytes / 4}},
                                   {"c", DType::kF8E4M3, {4099}},
                                   {"d", DType::kI64, {4099}},
                                   {"e", DType::kF4, {8198}}}) {
      Bytes& old = bytes_.emplace_back(info.bytes());
      for (size_t i = 0; i + 8 <= old.size(); i += 8) store(&old[i], random());
      Bytes& fresh = bytes_.emplace_back(old);
      for (size_t i = random() % 200; i < fresh.size(); i += 1 + random() % 400) ++fresh[i];
      before.push_back({info, old});
      after.push_back({info, fresh});
    }
  }

  static constexpr uint64_t kRowBytes = 1004;
  Weights before;
  Weights after;

 private:
  std::deque<Bytes> bytes_;
};

/// Gives a GPU work whose answers the CPU knows.
class Examination {
 public:
  Examination(Gpu& gpu, uint64_t size) : gpu_(gpu), host_(size) {}

  std::vector<Check> run() {
    attempt("copy", [&] { return copy(); });
    if (!checks_.front().passed) return checks_;
    attempt("hash", [&] { return hash(); });
    for (const Codec codec : {Codec::kRelative, Codec::kAbsolute}) {
      attempt(concat(to_string(codec), " compare"), [&] { return compare(codec); });
      std::optional<Update> update;
      const std::unique_ptr<Snapshot> held = upload(host_.before, {});
      attempt(concat(to_string(codec), " locate"), [&] { return locate(codec, *held, update); });
      attempt(concat(to_string(codec), " scatter"), [&] {
        return update && timed([&] { update->commit(); }) && holds(*held, host_.after);
      });
    }
    for (const DType dtype : {DType::kBF16, DType::kF16})
      attempt(concat("compare from F32 to ", to_string(dtype)), [&] { return cast(dtype); });
    attempt("catch-up", [&] { return catch_up(); });
    attempt("scatter from the host", [&] { return put(); });
    attempt("pinned snapshot", [&] { return pinned(); });
    attempt("placements", [&] { return placements(); });
    attempt("block FP8", [&] { return quantize(); });
    return checks_;
  }

 private:
  template <typename Body>
  void attempt(std::string name, const Body& body) {
    Check& check = checks_.emplace_back(std::move(name), false, "its result is not the CPU's");
    try {
      check.passed = body();
      if (check.passed) check.detail = concat(std::fixed, std::setprecision(1), speed_, " GB/s");
    } catch (const OutOfMemory&) {
      throw;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kCancelled) throw;
      check.detail = error.what();
    }
  }

  template <typename Body>
  bool timed(const Body& body) {
    uint64_t bytes = 0;
    for (const Tensor& tensor : host_.before) bytes += tensor.data.size();
    const auto started = Clock::now();
    body();
    speed_ = static_cast<double>(bytes) / 1e9 / Seconds(Clock::now() - started).count();
    return true;
  }

  std::unique_ptr<Snapshot> upload(const Weights& weights, const Cast& cast) const {
    const MemorySource given(weights);
    return std::make_unique<Snapshot>(CastSource(given, cast), given.ties(), Execution(),
                                      std::vector(weights.size(), &gpu_), true);
  }

  /// Hashes on the host, so that a wrong hash on the GPU cannot hide a wrong write.
  static bool holds(const Snapshot& held, const Weights& weights, const Cast& cast = {}) {
    return scan(held.source(), {}, "", [](const Cell&, ByteView) {}) == digest(weights, {}, cast);
  }

  bool copy() {
    before_ = upload(host_.before, {});
    timed([&] { after_ = upload(host_.after, {}); });
    return holds(*after_, host_.after);
  }

  bool hash() {
    Digest found;
    timed([&] { found = scan(after_->source(), {}); });
    return found == digest(host_.after);
  }

  bool is_same_patch(const Weights& host_before, const Snapshot& before,
                     const DiffOptions& options) {
    std::optional<Patch> found;
    timed(
        [&] { found = diff(read_only(before.weights()), read_only(after_->weights()), options); });
    return found->blob().read_all() == diff(host_before, host_.after, options).blob().read_all();
  }

  bool compare(Codec codec) { return is_same_patch(host_.before, *before_, {codec}); }

  bool cast(DType dtype) {
    const MemorySource given(host_.before);
    const Snapshot near(CastSource(given, Cast{dtype}), given.ties(), {});
    const Snapshot gpu_snapshot(CastSource(before_->source(), Cast{dtype}), given.ties(), {},
                                gpus_of(before_->source()), true);
    return holds(gpu_snapshot, host_.before, {dtype}) &&
           is_same_patch(read_only(near.weights()), gpu_snapshot, {.cast = {dtype}});
  }

  bool locate(Codec codec, const Snapshot& held, std::optional<Update>& update) {
    const Patch patch = diff(host_.before, host_.after, {codec});
    return timed([&] { update = prepare(patch, held.weights()); });
  }

  bool catch_up() {
    const std::unique_ptr<Snapshot> held = upload(host_.before, {});
    const Patch forth = diff(host_.before, host_.after);
    const Patch chain[] = {forth, diff(host_.after, host_.before), forth};
    const Update update = prepare(chain, held->weights());
    return timed([&] { update.commit(); }) && holds(*held, host_.after);
  }

  bool put() {
    const std::unique_ptr<Snapshot> held = upload(host_.before, {});
    const Update update = prepare(diff(host_.before, host_.after), held->weights());
    timed([&] {
      for (const MutableTensor& tensor : held->weights()) {
        const TensorChanges changes = update.changes(tensor.info.name);
        gpu_.scatter(tensor.data.data(), element_bytes(tensor.info.dtype), changes.positions,
                     changes.values);
      }
    });
    return holds(*held, host_.after);
  }

  bool pinned() {
    const Source& old = before_->source();
    const Snapshot held(old, old.ties(), {}, gpus_of(old));
    Edits edits;
    timed([&] {
      write_patch(&held.source(), after_->source(), Codec::kRelative, {},
                  Sink::serial([](ByteView) {}), &edits);
      held.swap_with(edits, {});
    });
    if (!holds(held, host_.after)) return false;
    held.swap_with(edits, {});
    return holds(held, host_.before);
  }

  /// Places the first tensor without its first three and last three columns, stored transposed.
  bool placements() {
    const Tensor& old = host_.before.front();
    const Extents shape = {old.info.shape[0], old.info.shape[1] - 6};
    const std::shared_ptr<uint8_t> memory = gpu_.keeper(false).allocate(old.data.size());
    const Placement box = {"a",          {0, 3},        shape,
                           memory.get(), {1, shape[0]}, gpu_.shared_from_this()};
    const std::vector<Cell> cells = cells_of({old.info}, {0});
    std::vector<std::vector<HeldSlice>> slices(cells.size());
    Buffer<uint8_t> scratch;
    const auto take = [&](const StridedSlice& slice, size_t i, const Tensor& from) {
      return slice.take_from(cells[i], from.data.subspan(cells[i].offset), scratch);
    };
    cut_into_cells(slices_of(box, old.info, box.device.get()).front(),
                   [&](uint64_t i, const StridedSlice& slice) {
                     slices[i].push_back({slice});
                     slice.write(take(slice, i, old));
                   });
    const Patch patch = diff(host_.before, host_.after, {Codec::kAbsolute});
    const Chain chain({&patch, 1});
    GpuReplay replay;
    const Schema& schema = chain.last().schema;
    timed([&] {
      replay = GpuReplay({&chain}, {schema, cells, [&](size_t i) { return slices[i]; }}, {});
    });
    speed_ /= 2;
    replay.write();
    Buffer<uint8_t> read;
    for (size_t i = 0; i < cells.size(); ++i) {
      for (size_t p = 0; p < slices[i].size(); ++p) {
        const StridedSlice& slice = slices[i][p].slice;
        const ByteView wanted = take(slice, i, host_.after.front());
        if (replay.find(i) == nullptr || !std::ranges::equal(slice.read(read), wanted) ||
            replay.find(i)->remainders[p].after != slice.remainder(wanted))
          return false;
      }
    }
    return true;
  }

  /// Quantises the first tensor's bytes, made finite, as a matrix with ragged blocks.
  bool quantize() {
    using kernels::Number;
    const Tensor& first = host_.before.front();
    Bytes weights(first.data.begin(), first.data.end());
    for (size_t i = 1; i < weights.size(); i += 2) weights[i] = (weights[i] & 0x83) | 0x3C;
    const kernels::Format format = {
        Number::kE4M3, kernels::Scaling::kLargestInF32, 8, false, 128, 128, Number::kBf16,
        Number::kF32};
    const auto rows = static_cast<uint32_t>(first.info.shape[0]);
    constexpr uint32_t kColumns = Specimen::kRowBytes / 2;
    const std::unique_ptr<Snapshot> held = upload({{first.info, weights}}, {});
    const kernels::Matrix matrix = {format, rows,          kColumns, 0,
                                    rows,   Number::kBf16, 0,        held->source().address({})};
    Bytes expected(size_t{rows} * kColumns);
    Gpu& keeper = gpu_.keeper(false);
    const gpu::Memory codes = keeper.allocate(expected.size());
    GpuFill fill;
    const kernels::Kernels& host = kernels::active();
    for (uint32_t top = 0; top < rows; top += format.height) {
      const uint32_t bottom = std::min(top + format.height, rows);
      const size_t start = size_t{top} * kColumns;
      const kernels::Tile tile = {&weights[2 * start], Specimen::kRowBytes, bottom - top, kColumns};
      std::vector<kernels::Bounds> bounds(matrix.across());
      std::vector<kernels::Scale> scales(matrix.across());
      host.bound(tile, format, bounds.data());
      host.scale(bounds, format, scales.data());
      host.round(tile, format, scales.data(), &expected[start], kColumns);
      const gpu::QuantizeTask task = {matrix, kernels::Part::kCodes, top, bottom,
                                      -static_cast<int64_t>(start)};
      fill.add({.gpu = &keeper, .quantized = {task}}, keeper,
               {codes.get() + start, tile.rows * kColumns});
    }
    timed([&] { fill.run(); });
    speed_ /= 2;
    Bytes found(expected.size());
    for (size_t start = 0; start < found.size(); start += kCellBytes) {
      const size_t size = std::min<size_t>(kCellBytes, found.size() - start);
      keeper.read(flat_rows(codes.get() + start, size), {&found[start], size});
    }
    return found == expected;
  }

  Gpu& gpu_;
  Specimen host_;
  std::unique_ptr<Snapshot> before_;
  std::unique_ptr<Snapshot> after_;
  std::vector<Check> checks_;
  double speed_ = 0;
};

}  // namespace

std::vector<GpuReport> doctor_gpus() {
  std::vector<GpuReport> reports;
  for (int index = 0; index < Gpu::count(); ++index) {
    const std::shared_ptr<Gpu> gpu = Gpu::open(index, nullptr);
    reports.push_back({gpu->context().backend().name(), Examination(*gpu, 64 << 20).run()});
  }
  return reports;
}

std::shared_ptr<CudaDevice> cuda_device(int index, void* stream, void (*make_room)()) {
  static std::mutex mutex;
  static std::set<int> passed;
  if (make_room != nullptr) GpuContext::make_room_with(make_room);
  std::shared_ptr<Gpu> gpu = Gpu::open(index, stream);
  const std::scoped_lock lock(mutex);
  if (passed.contains(index)) return gpu;
  for (const Check& check : Examination(gpu->keeper(false), kCellBytes).run()) {
    if (!check.passed)
      throw IoError(concat("GPU ", index, " failed the check ", quote(check.name), ": ",
                           check.detail, "; see `weightpulse doctor --gpu`"));
  }
  passed.insert(index);
  return gpu;
}

}  // namespace weightpulse
