#include "entries.h"
#include "image/canvas.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

constexpr int64_t kMirrorGroup = 5;  // Pixels in 16 bytes.

// Needs a width above kMirrorGroup. The spare 16th byte always lies inside the row, and is written again.
TENSORYARD_AVX2 void mirror_rows(const uint8_t* first, int64_t stride, const Surface out) {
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

}  // namespace

void mirror(const uint8_t* first, int64_t stride, const Surface& out) {
  out.width > kMirrorGroup ? mirror_rows(first, stride, out) : mirror_portable(first, stride, out);
}

}  // namespace tensoryard::avx2
