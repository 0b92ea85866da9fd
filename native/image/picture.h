// Pixels on their way from a decoder to the canvas.
#pragma once

#include <cstdint>
#include <span>

#include "job.h"
#include "scratch.h"

namespace tensoryard::image {

using Bytes = std::span<const uint8_t>;

inline Bytes bytes_at(int64_t address, int64_t size) {
  return {reinterpret_cast<const uint8_t*>(address), static_cast<size_t>(size)};
}

constexpr int64_t kRgb = 3;  // Bytes in an RGB pixel.

// Vector loads may run this far past the last sample of a plane that is to be resized.
constexpr int64_t kPlaneSlack = 32;

constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

// A rectangle of an image's samples, addressed by the coordinates of the whole image.
struct Plane {
  const uint8_t* data;  // The sample at (left, top).
  int64_t left, top;
  int64_t stride;    // Bytes from row to row.
  int64_t step = 1;  // Bytes from column to column.

  const uint8_t* at(int64_t x, int64_t y) const { return data + (y - top) * stride + (x - left) * step; }
};

enum class Layout { kInterleavedRgb, kGrey, kYCbCr };

// A decoded region of an image, and at least one more chroma sample on each side of a halved axis.
struct Picture {
  Layout layout;
  Plane planes[3];                               // Only kYCbCr has more than one.
  bool half_width = false, half_height = false;  // Of the chroma planes.

  int plane_count() const { return layout == Layout::kYCbCr ? 3 : 1; }
};

// A rectangle of RGB pixels to write.
struct Surface {
  uint8_t* data;
  int64_t width, height, stride;

  uint8_t* row(int64_t y) const { return data + y * stride; }
  Size size() const { return {width, height}; }
  Surface part(const Rect& rect) const {
    return {row(rect.top) + rect.left * kRgb, rect.width, rect.height, stride};
  }
  Picture picture() const { return {Layout::kInterleavedRgb, {{data, 0, 0, stride, kRgb}}}; }
};

// Its rows follow each other without padding, and kPlaneSlack follows them.
inline Surface new_surface(Size size, Scratch& scratch) {
  const int64_t stride = size.width * kRgb;
  return {scratch.take<uint8_t>(stride * size.height + kPlaneSlack), size.width, size.height, stride};
}

}  // namespace tensoryard::image
