#pragma once

#include <memory>
#include <optional>

#include "base/buffer.h"
#include "base/parallel.h"
#include "gpu/compare.h"
#include "kernels/kernels.h"
#include "tensor/schema.h"

namespace weightpulse {

/// A cell's bytes, or the F32 values that a cast turns into them.
struct CellView {
  const uint8_t* data = nullptr;
  size_t size = 0;  ///< After any cast.
  kernels::CastKernel cast = nullptr;
};

/// Weights that can be read a cell at a time: in memory, in files, or rebuilt from patches.
class Source {
 public:
  /// Reads cells for one thread. A result lasts until the reader's next call.
  class Reader {
   public:
    virtual ~Reader() = default;
    /// Leaves any cast to the caller, who can fuse it with other work.
    virtual CellView peek(const Cell& cell) = 0;
    ByteView read(const Cell& cell);

   private:
    Buffer<uint8_t> cast_;
  };

  virtual ~Source() = default;
  virtual std::unique_ptr<Reader> reader() const = 0;
  /// Where a GPU holds the cell; `gpu` is null if no GPU does. A reader would copy such a cell to
  /// the host, but most work is better done on the GPU.
  virtual GpuCell on_gpu(const Cell& /*cell*/) const { return {}; }
  const Schema& schema() const { return schema_; }
  const Ties& ties() const { return ties_; }

 protected:
  Schema schema_;
  Ties ties_;
};

/// The reader of a source that copies each cell out of files.
class CopyingReader final : public Source::Reader {
 public:
  explicit CopyingReader(std::function<void(const Cell&, MutableByteView)> copy)
      : copy_(std::move(copy)) {}

  CellView peek(const Cell& cell) override {
    copy_(cell, bytes_.reset(cell.size));
    return {bytes_.data(), cell.size};
  }

 private:
  std::function<void(const Cell&, MutableByteView)> copy_;
  Buffer<uint8_t> bytes_;
};

/// Another source, seen through a Cast. `inner` must outlive the CastSource.
class CastSource final : public Source {
 public:
  /// Throws InvalidArgument for a dtype that is not a cast target or a pattern that fits nothing.
  CastSource(const Source& inner, const Cast& cast);
  /// Gives each tensor its dtype in `wire`, which came from `cast_schema`.
  CastSource(const Source& inner, Schema wire);
  std::unique_ptr<Reader> reader() const override;
  GpuCell on_gpu(const Cell& cell) const override;

 private:
  class CastReader;
  const Source& inner_;
};

/// The tensors after `cast`.
Schema cast_schema(Schema schema, const Cast& cast);
/// Throws InvalidArgument for a pattern of `cast` that fits none of the tensors.
void check_keep(const Schema& schema, const Cast& cast);
/// Throws InvalidArgument unless F32 can be cast to `dtype`.
void check_cast_target(DType dtype);
/// Rounds F32 to BF16 or F16.
kernels::CastKernel cast_kernel(DType dtype);

/// Runs over `cells` in parallel. Each thread gets its own worker from `make_worker`, and calls it
/// with the index of each cell that it takes.
template <typename MakeWorker>
void for_each_cell(const std::vector<Cell>& cells, const Execution& execution,
                   std::string_view stage, MakeWorker make_worker) {
  uint64_t total = 0;
  for (const Cell& cell : cells) total += cell.size;
  Meter meter(execution.progress, stage, total);
  std::vector<std::optional<decltype(make_worker())>> workers(threads_for(execution, total));
  parallel_for(cells.size(), workers.size(), [&](size_t index, unsigned thread) {
    auto& worker = workers[thread];
    if (!worker) worker.emplace(make_worker());
    (*worker)(index);
    meter.add(cells[index].size);
  });
}

/// Whether a GPU has any of the tensors.
bool is_on_gpus(const Source& source);
/// For each tensor, the Gpu::keeper of the GPU that holds the tensor, or null.
std::vector<Gpu*> gpus_of(const Source& source);

/// Reads all of `source` and returns each tensor's CRC. `visit` is as for `scan`.
std::vector<uint64_t> scan_crcs(const Source& source, const Execution& execution,
                                std::string_view stage = "hashing",
                                const std::function<void(const Cell&, ByteView)>& visit = {});

/// Reads all of `source` and returns its digest. Any `visit` sees each of the cells that were
/// hashed, from many threads at once.
Digest scan(const Source& source, const Execution& execution, std::string_view stage = "hashing",
            const std::function<void(const Cell&, ByteView)>& visit = {});

}  // namespace weightpulse
