#include "tensor/strided_slice.h"

#include "base/text.h"
#include "kernels/crc.h"
#include "kernels/kernels.h"
#include "tensor/dtype.h"

namespace weightpulse {
namespace {

struct Axis {
  uint64_t size;
  uint64_t in_tensor;
  uint64_t in_memory;
};

void copy_rows(const StridedRows& from, const StridedRows& to) {
  const size_t width = from.width;
  for (uint64_t row = 0; row < from.rows; ++row) {
    const uint8_t* source = from.data + row * from.row_stride * width;
    uint8_t* target = to.data + row * to.row_stride * width;
    if (from.column_stride == 1 && to.column_stride == 1) {
      std::memcpy(target, source, from.columns * width);
      continue;
    }
    const unsigned lane_width = std::min(from.width, 4U);
    kernels::with_lane_type(lane_width, [&](auto lane) {
      for (size_t within = 0; within < width; within += lane_width) {
        for (uint64_t i = 0; i < from.columns; ++i)
          store(target + i * to.column_stride * width + within,
                load<decltype(lane)>(source + i * from.column_stride * width + within));
      }
    });
  }
}

/// Rows of the shape of `like` in host memory. Write through the result only if `data` is writable.
StridedRows rows_at(const uint8_t* data, const StridedRows& like, uint64_t pitch) {
  return {const_cast<uint8_t*>(data), like.width, like.rows, like.columns, pitch, 1};
}

void unroll(std::span<const Axis> outer, StridedSlice slice, std::vector<StridedSlice>& slices) {
  if (outer.empty()) {
    slices.push_back(slice);
    return;
  }
  for (uint64_t i = 0; i < outer.front().size; ++i) {
    unroll(outer.subspan(1), slice, slices);
    slice.first += outer.front().in_tensor;
    slice.memory.data += outer.front().in_memory * slice.memory.width;
  }
}

}  // namespace

bool StridedSlice::holds(uint64_t offset) const {
  const uint64_t element = offset / memory.width;
  return element >= first && element < end() &&
         (is_dense_in_tensor() || (element - first) % pitch < memory.columns);
}

uint8_t* StridedSlice::address_of(uint64_t offset) const {
  const uint64_t element = offset / memory.width - first;
  const uint64_t row = memory.rows == 1 ? 0 : element / pitch;
  const uint64_t place = row * memory.row_stride + (element - row * pitch) * memory.column_stride;
  return memory.data + place * memory.width + offset % memory.width;
}

ByteView StridedSlice::read(Buffer<uint8_t>& scratch) const {
  if (device == nullptr && memory.is_dense()) return {memory.data, bytes()};
  const MutableByteView out = scratch.reset(bytes());
  if (device != nullptr) {
    device->read(memory, out);
  } else {
    copy_rows(memory, rows_at(out.data(), memory, memory.columns));
  }
  return out;
}

void StridedSlice::write(ByteView bytes) const {
  if (device != nullptr) {
    device->write(memory, bytes);
  } else {
    copy_rows(rows_at(bytes.data(), memory, memory.columns), memory);
  }
}

uint64_t StridedSlice::locate(uint64_t lane, unsigned lane_width) const {
  const unsigned lanes = memory.width / lane_width;
  const uint64_t element = lane / lanes;
  return (element / memory.columns * memory.row_stride +
          element % memory.columns * memory.column_stride) *
             lanes +
         lane % lanes;
}

ByteView StridedSlice::take_from(const Cell& cell, ByteView cell_bytes,
                                 Buffer<uint8_t>& scratch) const {
  const uint8_t* start = &cell_bytes[offset_in(cell)];
  return StridedSlice{first, pitch, rows_at(start, memory, pitch), nullptr}.read(scratch);
}

void StridedSlice::put_into(const Cell& cell, MutableByteView cell_bytes, ByteView bytes) const {
  copy_rows(rows_at(bytes.data(), memory, memory.columns),
            rows_at(&cell_bytes[offset_in(cell)], memory, pitch));
}

uint64_t StridedSlice::remainder(ByteView bytes) const {
  const auto hash = kernels::active().remainder;
  if (is_dense_in_tensor()) return hash(bytes);
  const size_t run = memory.columns * memory.width;
  const uint64_t to_next_run = crc::join(crc::kOne, 0, pitch * memory.width);
  uint64_t sum = 0;
  for (uint64_t row = 0; row < memory.rows; ++row)
    sum = crc::multiply(to_next_run, sum) ^ hash(bytes.subspan(row * run, run));
  return sum;
}

std::vector<StridedSlice> slices_of(const Placement& box, const TensorInfo& tensor,
                                    Device* device) {
  const Extents in_tensor = row_major(outer_shape(box, tensor));
  const Extents in_memory = strides_of(box);
  uint64_t first = 0;
  std::vector<Axis> axes;
  for (size_t i = 0; i < box.shape.size(); ++i) {
    Axis axis = {box.shape[i], in_tensor[i], in_memory[i]};
    first += box.offset[i] * axis.in_tensor;
    if (axis.size == 0) return {};
    if (axis.size == 1) continue;
    if (!axes.empty() && axes.back().in_tensor == axis.size * axis.in_tensor &&
        axes.back().in_memory == axis.size * axis.in_memory) {
      axis.size *= axes.back().size;
      axes.pop_back();
    }
    axes.push_back(axis);
  }
  if (axes.empty() || axes.back().in_tensor != 1) axes.push_back({1, 1, 1});
  const Axis columns = axes.back();
  if (axes.size() == 1) axes.insert(axes.begin(), {1, columns.size, columns.size});
  const Axis rows = axes.end()[-2];
  std::vector<StridedSlice> slices;
  unroll(std::span(axes).first(axes.size() - 2),
         {first,
          rows.in_tensor,
          {box.data, element_bytes(tensor.dtype), rows.size, columns.size, rows.in_memory,
           columns.in_memory},
          device},
         slices);
  return slices;
}

void cut_into_cells(const StridedSlice& slice,
                    const std::function<void(uint64_t, const StridedSlice&)>& visit) {
  const StridedRows& all = slice.memory;
  const uint64_t cell_elements = kCellBytes / all.width;
  for (uint64_t row = 0, column = 0; row < all.rows;) {
    StridedSlice piece = slice;
    piece.first += row * slice.pitch + column;
    piece.memory.data += (row * all.row_stride + column * all.column_stride) * all.width;
    const uint64_t room = cell_elements - piece.first % cell_elements;
    piece.memory.columns = std::min(all.columns - column, room);
    piece.memory.rows = piece.memory.columns == all.columns
                            ? std::min(all.rows - row, 1 + (room - all.columns) / slice.pitch)
                            : 1;
    visit(piece.first / cell_elements, piece);
    column = (column + piece.memory.columns) % all.columns;
    if (column == 0) row += piece.memory.rows;
  }
}

}  // namespace weightpulse
