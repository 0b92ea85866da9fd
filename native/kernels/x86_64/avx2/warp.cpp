#include "entries.h"
#include "image/warp_rows.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

using namespace warping;

struct Sum {
  TENSORYARD_AVX2 void operator()(const uint8_t* corner, int64_t stride, const Weights& across,
                                  const Weights& down, uint8_t* out) const {
    // The even rows are in the two halves of one vector, and the odd rows in another.
    const Vec even = along_rows(load_halves(corner, corner + 2 * stride), across);
    const Vec odd = along_rows(load_halves(corner + stride, corner + 3 * stride), across);
    const Vec rows = _mm256_blend_epi16(_mm256_srli_epi32(even, kDroppedBits),
                                        _mm256_slli_epi32(odd, 16 - kDroppedBits), 0b10101010);
    const Vec halves = _mm256_madd_epi16(rows, _mm256_blend_epi32(pair(down, 0), pair(down, 2), 0b11110000));
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    sum = _mm_packs_epi32(_mm_srai_epi32(sum, kSumBits), sum);
    _mm_storeu_si32(out, _mm_packus_epi16(sum, sum));
  }

  TENSORYARD_AVX2_INLINE static Vec pair(const Weights& weights, int first) {
    int32_t both;
    std::memcpy(&both, &weights[first], sizeof both);
    return _mm256_set1_epi32(both);
  }

  TENSORYARD_AVX2_INLINE static Vec along_rows(Vec pixels, const Weights& weights) {
    const Vec left = in_both_halves(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const Vec right =
        in_both_halves(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    return _mm256_add_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(pixels, left), pair(weights, 0)),
                            _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, right), pair(weights, 2)));
  }
};

}  // namespace

void warp_rows(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch) {
  uint8_t* const row = scratch.take<uint8_t>(out.width * kRgb + 1);
  with_walk(step, kPositionBits,
            [&](const auto& walk) { run_inlined([&] { sum_rows<Sum>(wider, step, walk, out, row); }); });
}

}  // namespace tensoryard::avx2
