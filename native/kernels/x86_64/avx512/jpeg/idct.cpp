// A pass makes the eight transforms of a block at once. Each of its vectors has the eight in its low half for
// one output, and again in its high half for the next.
#include "image/jpeg/idct.h"

#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx512::jpeg {
namespace {

using Pairs = Vec[4];  // The frequencies (0, 4), (2, 6), (1, 3) and (5, 7), the same in both halves.

// The factors of each pair, for outputs 0 and 1 and then for 2 and 3.
alignas(Vec) constexpr auto kFactors = [] {
  std::array<std::array<std::array<int16_t, 32>, 4>, 2> factors{};
  for (int i = 0; i < 4; ++i) {
    const int sign = i < 2 ? 1 : -1, mirrored = i < 2 ? i : 3 - i;
    const int pairs[4][2] = {{kOne, mirrored == 0 ? kOne : -kOne},
                             {sign * kEven[mirrored][0], sign * kEven[mirrored][1]},
                             {kOdd[i][0], kOdd[i][1]},
                             {kOdd[i][2], kOdd[i][3]}};
    for (int pair = 0; pair < 4; ++pair) {
      for (int k = 0; k < 16; ++k) factors[i / 2][pair][i % 2 * 16 + k] = pairs[pair][k % 2];
    }
  }
  return factors;
}();

// Of the outputs in the halves of a pass's four results.
constexpr int kOutputs[4][2] = {{0, 1}, {2, 3}, {7, 6}, {5, 4}};

// For each pair of columns, where its rows are among the 32-bit elements of the first pass's packed results.
alignas(Vec) constexpr auto kTransposition = [] {
  std::array<std::array<int32_t, 16>, 4> places{};
  for (int pair = 0; pair < 4; ++pair) {
    for (int result = 0; result < 4; ++result) {
      for (int half = 0; half < 2; ++half) {
        const int row = kOutputs[result][half];
        places[pair][row] = places[pair][8 + row] =
            result / 2 * 16 + half * 8 + pair / 2 * 4 + result % 2 * 2 + pair % 2;
      }
    }
  }
  return places;
}();

// For each sample, row by row, where it is among the bytes that the second pass packs.
alignas(Vec) constexpr auto kSamplePlaces = [] {
  std::array<uint8_t, kBlockSize> places{};
  for (int row = 0; row < kBlockSide; ++row) {
    for (int result = 0; result < 4; ++result) {
      for (int half = 0; half < 2; ++half) {
        places[row * kBlockSide + kOutputs[result][half]] =
            half * 32 + row / 4 * 16 + result / 2 * 8 + row % 4 * 2 + result % 2;
      }
    }
  }
  return places;
}();

// The results are still to be shifted.
template <int kShift, int kOffset>
TENSORYARD_AVX512_INLINE void transform(const Pairs& in, Vec (&results)[4]) {
  const Vec rounding = _mm512_set1_epi32((kOffset << kShift) + (1 << (kShift - 1)));
  for (int i = 0; i < 2; ++i) {
    const auto& factors = kFactors[i];
    const Vec even = _mm512_dpwssd_epi32(_mm512_dpwssd_epi32(rounding, in[0], load(&factors[0])), in[1],
                                         load(&factors[1]));
    const Vec odd =
        _mm512_dpwssd_epi32(_mm512_madd_epi16(in[2], load(&factors[2])), in[3], load(&factors[3]));
    results[i] = _mm512_add_epi32(even, odd);
    results[2 + i] = _mm512_sub_epi32(even, odd);
  }
}

TENSORYARD_AVX512_INLINE Vec in_both_halves(const int16_t* values) {
  return _mm512_broadcast_i64x4(_mm256_load_si256(reinterpret_cast<const __m256i*>(values)));
}

// The first pass, down the columns.
TENSORYARD_AVX512_INLINE void transform_columns(Block& block, const Block& quantisers, int16_t& predictor,
                                                Pairs& pairs) {
  predictor += block.values[0];
  for (int i = 0; i < 4; ++i) {
    Vec values = in_both_halves(block.values + 16 * i);
    if (i == 0) values = _mm512_mask_set1_epi16(values, 1 | 1 << 16, predictor);
    pairs[i] = _mm512_mullo_epi16(values, in_both_halves(quantisers.values + 16 * i));
  }
  store(block.values, _mm512_setzero_si512());
  store(block.values + 32, _mm512_setzero_si512());

  Vec rows[4];
  transform<kFirstShift, 0>(pairs, rows);
  for (Vec& row : rows) row = _mm512_srai_epi32(row, kFirstShift);
  const Vec top = _mm512_packs_epi32(rows[0], rows[1]), bottom = _mm512_packs_epi32(rows[2], rows[3]);
  for (int i = 0; i < 4; ++i) pairs[i] = _mm512_permutex2var_epi32(top, load(&kTransposition[i]), bottom);
}

// The high 16 bits of the elements of `a` and `b` in turn, shifted on to whole samples.
TENSORYARD_AVX512_INLINE Vec interleave_samples(Vec a, Vec b) {
  const Vec high_words = _mm512_set4_epi32(0x0F0E, 0x0B0A, 0x0706, 0x0302);
  return _mm512_srai_epi16(_mm512_mask_shuffle_epi8(b, 0x3333'3333'3333'3333, a, high_words),
                           kSecondShift - 16);
}

TENSORYARD_AVX512_INLINE void store_two_rows(__m128i rows, uint8_t* out, int64_t stride) {
  _mm_storel_epi64(reinterpret_cast<__m128i*>(out), rows);
  _mm_storeh_pi(reinterpret_cast<__m64*>(out + stride), _mm_castsi128_ps(rows));
}

// The second pass, along the rows.
TENSORYARD_AVX512_INLINE void transform_rows(const Pairs& pairs, uint8_t* out, int64_t stride) {
  Vec columns[4];
  transform<kSecondShift, 128>(pairs, columns);
  const Vec bytes = _mm512_packus_epi16(interleave_samples(columns[0], columns[1]),
                                        interleave_samples(columns[2], columns[3]));
  const Vec samples = _mm512_permutexvar_epi8(load(&kSamplePlaces), bytes);
  store_two_rows(_mm512_castsi512_si128(samples), out, stride);
  store_two_rows(_mm512_extracti32x4_epi32(samples, 1), out + 2 * stride, stride);
  store_two_rows(_mm512_extracti32x4_epi32(samples, 2), out + 4 * stride, stride);
  store_two_rows(_mm512_extracti32x4_epi32(samples, 3), out + 6 * stride, stride);
}

}  // namespace

TENSORYARD_AVX512 void inverse_dct(Block* blocks, std::span<const BlockRole> roles, int64_t row,
                                   int64_t begin, int64_t end, Predictors predictors) {
  // A block's second pass comes after the next block's first, so that the CPU always has two things to do.
  // The first one to wait is a dummy.
  uint8_t nowhere[kBlockSide];
  struct {
    Pairs pairs;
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

}  // namespace tensoryard::avx512::jpeg
