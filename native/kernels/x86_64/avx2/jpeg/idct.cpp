#include "image/jpeg/idct.h"

#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx2::jpeg {
namespace {

TENSORYARD_AVX2_INLINE Vec dot(Vec pairs, int first, int second) {
  return _mm256_madd_epi16(pairs, factor_pair(first, second));
}

// Eight transforms at once, from the pairs (0, 4), (2, 6), (1, 3), (5, 7). Each half of out[i] has four
// results 2i and then four results 2i + 1.
template <int kShift, int kOffset>
TENSORYARD_AVX2_INLINE void transform(const Vec (&in)[4], Vec (&out)[4]) {
  const Vec rounding = _mm256_set1_epi32((kOffset << kShift) + (1 << (kShift - 1)));
  Vec results[kBlockSide];
  for (int i = 0; i < 2; ++i) {
    const Vec low = _mm256_add_epi32(dot(in[0], kOne, i == 0 ? kOne : -kOne), rounding);
    const Vec high = dot(in[1], kEven[i][0], kEven[i][1]);
    results[i] = _mm256_add_epi32(low, high);
    results[3 - i] = _mm256_sub_epi32(low, high);
  }
  for (int i = 0; i < 4; ++i) {
    const Vec even = results[i];
    const Vec odd = _mm256_add_epi32(dot(in[2], kOdd[i][0], kOdd[i][1]), dot(in[3], kOdd[i][2], kOdd[i][3]));
    results[i] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), kShift);
    results[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), kShift);
  }
  for (int i = 0; i < 4; ++i) out[i] = _mm256_packs_epi32(results[2 * i], results[2 * i + 1]);
}

// The first pass, down the columns. The result has one pair of columns in each vector, for all eight rows.
TENSORYARD_AVX2_INLINE void transform_columns(Block& block, const Block& quantisers, int16_t& predictor,
                                              Vec (&pairs)[4]) {
  Vec rows[4];
  Vec previous_dc = _mm256_zextsi128_si256(_mm_cvtsi32_si128(static_cast<uint16_t>(predictor)));
  predictor += block.values[0];
  for (int i = 0; i < 4; ++i) {
    const Vec values = load(block.values + 16 * i);
    pairs[i] = _mm256_mullo_epi16(i == 0 ? _mm256_add_epi16(values, previous_dc) : values,
                                  load(quantisers.values + 16 * i));
    store(block.values + 16 * i, _mm256_setzero_si256());
  }
  transform<kFirstShift, 0>(pairs, rows);
  const Vec top[2] = {pick<kEvenElements>(rows[0], rows[1]), pick<kOddElements>(rows[0], rows[1])};
  const Vec bottom[2] = {pick<kEvenElements>(rows[2], rows[3]), pick<kOddElements>(rows[2], rows[3])};
  for (int i = 0; i < 2; ++i) {
    pairs[i] = _mm256_inserti128_si256(top[i], _mm256_castsi256_si128(bottom[i]), 1);
    pairs[2 + i] = _mm256_permute2x128_si256(top[i], bottom[i], 0x31);
  }
}

TENSORYARD_AVX2_INLINE void store_two_rows(__m128i rows, uint8_t* out, int64_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

// The second pass, along the rows.
TENSORYARD_AVX2_INLINE void transform_rows(const Vec (&pairs)[4], uint8_t* out, int64_t stride) {
  Vec columns[4];
  transform<kSecondShift, 128>(pairs, columns);
  const Vec transpose = in_both_halves(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
  const Vec left = _mm256_shuffle_epi8(_mm256_packus_epi16(columns[0], columns[1]), transpose);
  const Vec right = _mm256_shuffle_epi8(_mm256_packus_epi16(columns[2], columns[3]), transpose);
  const Vec rows[2] = {_mm256_unpacklo_epi32(left, right), _mm256_unpackhi_epi32(left, right)};
  for (int i = 0; i < 2; ++i) {
    store_two_rows(_mm256_castsi256_si128(rows[i]), out + 2 * i * stride, stride);
    store_two_rows(_mm256_extracti128_si256(rows[i], 1), out + (4 + 2 * i) * stride, stride);
  }
}

}  // namespace

TENSORYARD_AVX2 void inverse_dct(Block* blocks, std::span<const BlockRole> roles, int64_t row, int64_t begin,
                                 int64_t end, Predictors predictors) {
  // A block's second pass comes after the next block's first, so that the CPU always has two things to do.
  // The first one to wait is a dummy.
  uint8_t nowhere[kBlockSide];
  struct {
    Vec pairs[4];
    uint8_t* out;
    int64_t stride;
  } waiting{{}, nowhere, 0}, next;
  for (int64_t column = begin; column < end; ++column) {
    for (const BlockRole& role : roles) {
      transform_columns(*blocks++, role.quantisers, predictors[role.component], next.pairs);
      next.out = role.samples + row * role.row_step + column * role.column_step;
      next.stride = role.stride;
      transform_rows(waiting.pairs, waiting.out, waiting.stride);
      waiting = next;
    }
  }
  transform_rows(waiting.pairs, waiting.out, waiting.stride);
}

}  // namespace tensoryard::avx2::jpeg
