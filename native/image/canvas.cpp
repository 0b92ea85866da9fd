#include "canvas.h"

#include <algorithm>
#include <cstring>

#include "kernels.h"

#ifdef TENSORYARD_AVX2
#include "avx2.h"
#endif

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

#ifdef TENSORYARD_AVX2
constexpr int64_t kMirrorGroup = 5;  // Pixels in 16 bytes.

// Needs a width above kMirrorGroup. The spare 16th byte always lies inside the row, and is written again.
TENSORYARD_AVX2 void mirror_avx2(const uint8_t* first, int64_t stride, const Surface out) {
  const __m128i spare_last = _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, 0);
  const __m128i row_end = _mm_setr_epi8(-1, 12, 13, 14, 9, 10, 11, 6, 7, 8, 3, 4, 5, 0, 1, 2);
  const auto at = [](const uint8_t* bytes) { return reinterpret_cast<const __m128i_u*>(bytes); };
  const int64_t size = out.width * kRgb;
  for (int64_t y = 0; y < out.height; ++y) {
    const uint8_t* source = first + y * stride + kRgb - size;
    uint8_t* row = out.row(y);
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(row + size - 16),
                     _mm_shuffle_epi8(_mm_loadu_si128(at(source)), row_end));
    int64_t done = 0;
    for (; done + 16 <= size; done += kMirrorGroup * kRgb) {
      _mm_storeu_si128(reinterpret_cast<__m128i_u*>(row + done),
                       _mm_shuffle_epi8(_mm_loadu_si128(at(source + size - done - 16)), spare_last));
    }
    row[done] = source[size - done - kRgb];
  }
}
#endif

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
#ifdef TENSORYARD_AVX2
  if (step == -kRgb && out.width > kMirrorGroup && use_avx2()) return mirror_avx2(first, stride, out);
#endif
  copy_strided(first, step, stride, out);
}

}  // namespace tensoryard::image
