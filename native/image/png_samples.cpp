// A faster way than libpng's for masks and 16-bit samples. libdeflate inflates a mask's long runs several
// times as fast as zlib, and a row's filter is undone a whole pixel at a time.
#include "png_samples.h"

#include <libdeflate.h>

#include <cstring>
#include <memory>

#include "checks.h"
#include "kernels/vectorised.h"

namespace tensoryard::image {
namespace {

constexpr size_t kSignature = 8, kChunkHead = 8, kChecksum = 4;

// The IDAT chunks, joined.
Bytes stream_of(Bytes file, Scratch& scratch) {
  uint8_t* const stream = scratch.take<uint8_t>(file.size());
  size_t size = 0;
  for (Bytes rest = file.subspan(kSignature); rest.size() >= kChunkHead + kChecksum;) {
    const size_t length = uint32_t{rest[0]} << 24 | rest[1] << 16 | rest[2] << 8 | rest[3];
    if (length > rest.size() - kChunkHead - kChecksum) break;
    if (std::memcmp(&rest[4], "IDAT", 4) == 0) {
      std::memcpy(stream + size, &rest[kChunkHead], length);
      size += length;
    }
    rest = rest.subspan(kChunkHead + length + kChecksum);
  }
  return {stream, size};
}

// Whether the file holds exactly `size` bytes. Checksums are left to the table's own.
bool inflate(Bytes file, uint8_t* out, size_t size, Scratch& scratch) {
  constexpr size_t kZlibHeader = 2;
  const Scratch::Loan loan(scratch);
  const Bytes stream = stream_of(file, scratch);
  if (stream.size() <= kZlibHeader) return false;
  const std::unique_ptr<libdeflate_decompressor, decltype(&libdeflate_free_decompressor)> decompressor(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (!decompressor) throw std::bad_alloc();
  const Bytes blocks = stream.subspan(kZlibHeader);
  return libdeflate_deflate_decompress(decompressor.get(), blocks.data(), blocks.size(), out, size,
                                       nullptr) == LIBDEFLATE_SUCCESS;
}

constexpr int kMostPixelBytes = 8;
using Pixel = int16_t __attribute__((vector_size(kMostPixelBytes * sizeof(int16_t))));
using PixelBytes = uint8_t __attribute__((vector_size(kMostPixelBytes)));

// The lanes beyond the pixel's own bytes hold whatever follows, which the next pixel writes over.
Pixel pixel_at(const uint8_t* first) {
  PixelBytes bytes;
  std::memcpy(&bytes, first, sizeof bytes);
  return __builtin_convertvector(bytes, Pixel);
}

Pixel magnitude(Pixel value) { return value < 0 ? -value : value; }

Pixel paeth(Pixel left, Pixel above, Pixel corner) {
  const Pixel to_left = magnitude(above - corner), to_above = magnitude(left - corner);
  const Pixel to_corner = magnitude(above - corner + left - corner);
  const Pixel other = to_above <= to_corner ? above : corner,
              to_other = to_above < to_corner ? to_above : to_corner;
  return to_left <= to_other ? left : other;
}

// `out` is written a whole vector at a time, and has room for that.
template <typename Predict>
void add_predictions(const uint8_t* row, const uint8_t* row_above, int64_t size, int64_t step, uint8_t* out,
                     Predict predict) {
  Pixel left{}, corner{};
  for (int64_t i = 0; i < size; i += step) {
    const Pixel above = pixel_at(row_above + i);
    left = (pixel_at(row + i) + predict(left, above, corner)) & 0xFF;
    corner = above;
    const auto bytes = __builtin_convertvector(left, PixelBytes);
    std::memcpy(out + i, &bytes, sizeof bytes);
  }
}

void undo_filter(int filter, const uint8_t* row, const uint8_t* above, int64_t size, int64_t step,
                 uint8_t* __restrict out) {
  enum Filter { kNone, kSub, kUp, kAverage, kPaeth };
  const auto add = [&](auto predict) { add_predictions(row, above, size, step, out, predict); };
  if (filter == kNone) std::memcpy(out, row, size);
  if (filter == kSub) add([](Pixel left, Pixel, Pixel) { return left; });
  if (filter == kAverage) add([](Pixel left, Pixel up, Pixel) { return (left + up) >> 1; });
  if (filter == kPaeth) add([](Pixel left, Pixel up, Pixel corner) { return paeth(left, up, corner); });
  for (int64_t i = 0; filter == kUp && i < size; ++i) out[i] = row[i] + above[i];
  require(filter <= kPaeth, "the PNG is damaged");
}

}  // namespace

const uint8_t* read_plain_rows(Bytes file, Size image, int64_t channels, int64_t sample_bytes, int64_t rows,
                               Scratch& scratch) {
  if (rows < image.height / 4) return nullptr;  // libdeflate cannot stop early.
  const int64_t step = sample_bytes * channels, size = image.width * step, room = size + kMostPixelBytes;
  // Each row starts with the number of its filter. The finished rows take the same memory, without those.
  uint8_t* const data = scratch.take<uint8_t>(image.height * (size + 1) + kMostPixelBytes);
  if (!inflate(file, data, image.height * (size + 1), scratch)) return nullptr;
  uint8_t *above = scratch.take<uint8_t>(room), *current = scratch.take<uint8_t>(room);
  std::memset(above, 0, room);
  for (int64_t y = 0; y < rows; ++y, std::swap(above, current)) {
    run_vectorised([=] {
      const uint8_t* const row = data + y * (size + 1);
      undo_filter(row[0], row + 1, above, size, step, current);
      uint8_t* __restrict const out = data + y * size;
      if (sample_bytes == 1) {
        std::memcpy(out, current, size);
      } else {
        for (int64_t i = 0, end = size; i < end; i += 2) out[i] = current[i + 1], out[i + 1] = current[i];
      }
    });
  }
  return data;
}

}  // namespace tensoryard::image
