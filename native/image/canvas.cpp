#include "canvas.h"

#include <algorithm>
#include <cstring>

#include "kernels/table.h"

namespace tensoryard::image {
namespace {

void copy_strided(const uint8_t* first, int64_t step, int64_t stride, const Surface out) {
  constexpr int64_t kBand = 64;  // Columns. When transposing, their source rows stay in the cache.
  for (int64_t left = 0; left < out.width; left += kBand) {
    const int64_t right = std::min(left + kBand, out.width);
    for (int64_t y = 0; y < out.height; ++y) {
      const uint8_t* source = first + y * stride;
      uint8_t* row = out.row(y);
      int64_t x = left;
      // Four bytes move faster than three. Only the source's last pixel has none after it, and that is a
      // corner.
      if (y > 0 && y + 1 < out.height) {
#pragma GCC unroll 4
        for (; x < right - 1; ++x) std::memcpy(row + x * kRgb, source + x * step, kRgb + 1);
      }
      for (; x < right; ++x) std::memcpy(row + x * kRgb, source + x * step, kRgb);
    }
  }
}

}  // namespace

Colour colour_of(const Step& step) {
  const auto level = [&](int c) -> uint8_t { return step.fill[c] > 0 ? std::min(step.fill[c], 255.0) : 0; };
  return {level(0), level(1), level(2)};
}

void fill(const Surface& surface, Colour colour) {
  if (surface.width == 0 || surface.height == 0) return;
  uint8_t* const row = surface.data;
  const int64_t size = surface.width * kRgb;
  for (int64_t i = 0; i < size; i += kRgb) std::memcpy(row + i, colour.data(), kRgb);
  for (int64_t y = 1; y < surface.height; ++y) std::memcpy(surface.row(y), row, size);
}

void copy_pixels(const uint8_t* first, int64_t step, int64_t stride, const Surface& out) {
  if (step == kRgb) {
    for (int64_t y = 0; y < out.height; ++y) std::memcpy(out.row(y), first + y * stride, out.width * kRgb);
    return;
  }
  if (step == -kRgb) return kernels().mirror(first, stride, out);
  copy_strided(first, step, stride, out);
}

void mirror_portable(const uint8_t* first, int64_t stride, const Surface& out) {
  copy_strided(first, -kRgb, stride, out);
}

}  // namespace tensoryard::image
