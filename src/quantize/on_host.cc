#include "quantize/on_host.h"

#include <atomic>

#include "gpu/pipeline.h"

namespace weightpulse {
namespace {

using kernels::Bounds;
using kernels::Number;
using kernels::Part;
using kernels::Scale;

constexpr size_t kStripBytes = 192 << 10;

template <typename T>
void transpose(const uint8_t* from, size_t column_stride, size_t rows, size_t columns,
               uint8_t* to) {
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < rows; ++row) {
      store(to + (row * columns + column) * sizeof(T),
            load<T>(from + (column * column_stride + row) * sizeof(T)));
    }
  }
}

/// `codes` has a byte for each code, and zeros up to the next multiple of 32.
void pack_row(const uint8_t* codes, unsigned bits, MutableByteView row) {
  if (bits == 4) {
    for (size_t i = 0; i < row.size(); ++i) {
      const auto pair = load<uint16_t>(codes + 2 * i);
      row[i] = pair | pair >> 4;
    }
    return;
  }
  for (size_t at = 0; at < row.size(); at += bits, codes += 8) {
    const uint64_t bytes = kernels::packed(load<uint64_t>(codes), bits);
    std::memcpy(&row[at], &bytes, std::min<size_t>(bits, row.size() - at));
  }
}

template <typename T>
void store_scales(std::span<const Scale> scales, uint8_t* out) {
  for (size_t i = 0; i < scales.size(); ++i) store<T>(out + i * sizeof(T), scales[i].stored);
}

}  // namespace

void convert_floats(const uint8_t* from, Number given, size_t count, uint8_t* to, Number wanted) {
  if (given == Number::kF32)
    return cast_kernel(wanted == Number::kBf16 ? DType::kBF16 : DType::kF16)(from, count, to);
  const size_t size = kernels::bytes_of(wanted);
  for (size_t i = 0; i < count; ++i) {
    const uint32_t bits =
        kernels::narrowed(kernels::widened(load<uint16_t>(from + 2 * i), given), wanted);
    std::memcpy(to + i * size, &bits, size);
  }
}

struct HostQuantizer::Work {
  const Input& input;
  const NamedMatrix& named;
  const kernels::Matrix& matrix;
  Part part;
  uint32_t from;
  uint32_t to;
  uint8_t* out;
  size_t codes_pitch;  ///< Of the unpacked codes.

  uint8_t* row(uint32_t number) const {
    return out + size_t{number - from} * matrix.row_bytes(part);
  }
};

CellView HostQuantizer::peek(const Input& input, uint64_t offset, uint64_t size) {
  if (share_ != input.share.get()) {
    share_ = input.share.get();
    reader_ = share_->source().reader();
    peeked_ = {};
  }
  if (std::tie(peeked_.tensor, peeked_.offset, peeked_.size) !=
      std::tie(input.index, offset, size)) {
    peeked_ = {};
    view_ = reader_->peek({input.index, offset, size});
    peeked_ = {input.index, offset, size};
  }
  return view_;
}

/// Returns some held rows and columns in row-major order, and in the type `format.weights`.
kernels::Tile HostQuantizer::stage(const Work& work, uint32_t top, uint32_t bottom, uint32_t left,
                                   uint32_t columns) {
  const kernels::Matrix& matrix = work.matrix;
  const size_t size = kernels::bytes_of(matrix.given);
  kernels::Tile tile = {nullptr, matrix.columns * size, bottom - top, columns};
  if (matrix.column_stride == 0) {
    const uint64_t start = work.named.start + (top - matrix.first) * tile.stride;
    tile.data = peek(work.input, start, tile.rows * tile.stride).data + left * size;
  } else {
    const size_t stride = matrix.column_stride;
    const uint8_t* whole =
        peek(work.input, work.named.start, ((matrix.columns - 1) * stride + matrix.rows) * size)
            .data;
    tile.stride = columns * size;
    uint8_t* turned = turned_.reset(tile.rows * tile.stride).data();
    (size == 2 ? transpose<uint16_t> : transpose<uint32_t>)(whole + (left * stride + top) * size,
                                                            stride, tile.rows, columns, turned);
    tile.data = turned;
  }
  const Number wanted = matrix.format.weights;
  if (matrix.given == wanted) return tile;
  const size_t stride = size_t{columns} * kernels::bytes_of(wanted);
  uint8_t* rounded = rounded_.reset(tile.rows * stride).data();
  for (size_t row = 0; row < tile.rows; ++row)
    convert_floats(tile.data + row * tile.stride, matrix.given, columns, rounded + row * stride,
                   wanted);
  return {rounded, stride, tile.rows, columns};
}

void HostQuantizer::write_strip(const Work& work, uint32_t top, uint32_t bottom, uint32_t left,
                                uint32_t blocks) {
  const kernels::Matrix& matrix = work.matrix;
  const kernels::Format& format = matrix.format;
  const kernels::Kernels& active = kernels::active();
  const uint32_t first_held = std::clamp(matrix.first, top, bottom);
  const uint32_t end_held = std::clamp(matrix.end, first_held, bottom);
  const uint32_t column = left * format.width;
  const uint32_t columns = std::min(blocks * format.width, matrix.columns - column);
  std::optional<kernels::Tile> staged;
  const auto rows_from = [&](uint32_t from, uint32_t to) {
    from = std::max(from, first_held);
    to = std::min(to, end_held);
    if (from >= to) return kernels::Tile{nullptr, 0, 0, columns};
    if (!staged) staged = stage(work, first_held, end_held, column, columns);
    const size_t stride = staged->stride;
    // While one strip is rounded, the next comes into the cache.
    const size_t size = kernels::bytes_of(format.weights);
    const size_t ahead = format.height == 1 ? std::max<size_t>(stride, 8192)
                         : column + columns == matrix.columns
                             ? format.height * stride - column * size
                             : columns * size;
    return kernels::Tile{staged->data + (from - first_held) * stride, stride, to - from, columns,
                         ahead};
  };

  const std::span<Bounds> bounds = bounds_.reset(blocks);
  for (uint32_t row = top; row < bottom; row += format.height) {
    Bounds* known = matrix.known != nullptr ? matrix.known + matrix.block_at(row) + left : nullptr;
    bool is_known = known != nullptr;
    for (size_t b = 0; is_known && b < blocks; ++b) {
      bounds[b] = std::atomic_ref(known[b]).load(std::memory_order_relaxed);
      is_known = bounds[b].below != kernels::kUnknown.below;
    }
    if (!is_known) active.bound(rows_from(row, row + format.height), format, bounds.data());
    for (size_t b = 0; known != nullptr && !is_known && b < blocks; ++b)
      std::atomic_ref(known[b]).store(bounds[b], std::memory_order_relaxed);
    if (work.part == Part::kBounds) {
      std::memcpy(work.row(row / format.height) + left * sizeof(Bounds), bounds.data(),
                  bounds.size_bytes());
      continue;
    }
    Scale* scales = &scales_[size_t{(row - top) / format.height} * matrix.across() + left];
    if (!active.scale(bounds, format, scales)) throw_unfit(work.input.whole().name);
    if (work.part != Part::kCodes) continue;
    const uint32_t from = std::max(row, work.from);
    uint8_t* codes = format.is_packed ? &codes_[(from - top) * work.codes_pitch] : work.row(from);
    active.round(rows_from(from, std::min(row + format.height, work.to)), format, scales,
                 codes + column, work.codes_pitch);
  }
}

void HostQuantizer::write_rows(const Work& work, uint32_t top, uint32_t bottom) {
  const kernels::Matrix& matrix = work.matrix;
  const kernels::Format& format = matrix.format;
  const uint32_t across = matrix.across();
  const size_t block_bytes =
      size_t{format.height} * format.width * kernels::bytes_of(format.weights);
  const uint32_t blocks = divide_up(across, divide_up(across * block_bytes, kStripBytes));
  const std::span<const Scale> scales =
      scales_.reset(divide_up(bottom - top, format.height) * across);
  for (uint32_t left = 0; left < across; left += blocks)
    write_strip(work, top, bottom, left, std::min(blocks, across - left));

  const uint32_t first = matrix.rows_of(work.part, top);
  const uint32_t from = std::max(first, work.from);
  const uint32_t to = std::min(matrix.rows_of(work.part, bottom), work.to);
  if (work.part == Part::kScales) {
    kernels::with_lane_type(kernels::bytes_of(format.scale), [&](auto zero) {
      store_scales<decltype(zero)>(scales, work.row(first));
    });
  } else if (work.part == Part::kZeros && !matrix.packs_zeros()) {
    for (size_t i = 0; i < scales.size(); ++i)
      work.row(first)[i] = kernels::integer_code(scales[i].zero, format);
  } else if (work.part == Part::kZeros) {
    for (uint32_t row = from; row < to; ++row) {
      for (size_t b = 0; b < across; ++b) {
        store(work.row(row) + 4 * b,
              kernels::zero_word(&scales[b], across, bottom - top, row - first, format));
      }
    }
  } else if (work.part == Part::kCodes && format.is_packed) {
    for (uint32_t row = from; row < to; ++row) {
      uint8_t* codes = &codes_[(row - top) * work.codes_pitch];
      std::fill(codes + matrix.columns, codes + work.codes_pitch, 0);
      pack_row(codes, format.bits, {work.row(row), matrix.row_bytes(Part::kCodes)});
    }
  }
}

void HostQuantizer::write(const Input& input, const NamedMatrix& named, Part part, uint32_t from,
                          uint32_t to, uint8_t* out) {
  const kernels::Matrix& matrix = named.matrix;
  const kernels::Format& format = matrix.format;
  const size_t pitch = format.is_packed ? divide_up(matrix.columns, 32) * 32 : matrix.columns;
  const Work work = {input, named, matrix, part, from, to, out, pitch};
  const uint32_t step = format.height == 1 ? kernels::kZeroRows : format.height;
  if (format.is_packed) codes_.reset(step * pitch);
  const uint32_t end = matrix.end_of(part, to);
  for (uint32_t top = matrix.start_of(part, from); top < end; top += step)
    write_rows(work, top, std::min(top + step, end));
}

}  // namespace weightpulse
