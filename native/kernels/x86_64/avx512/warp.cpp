// Sixteen pixels at a time. Their weights are computed side by side, and each pixel is then summed in a
// quarter of a vector.
#pragma GCC diagnostic ignored "-Wpsabi"  // Vectors pass only between functions that are inlined.

#include "../avx2/entries.h"
#include "entries.h"
#include "image/warp_rows.h"
#include "vectors.h"

namespace tensoryard::avx512 {
namespace {

using namespace warping;

constexpr int kLanes = sizeof(Ints) / sizeof(int32_t);

// For each pixel of a row.
struct Positions {
  uint32_t* offsets;  // Of its first tap, or 0 if it lies outside.
  int32_t* phases;    // Across, with that down above it. Negative if it lies outside.
};

template <typename Walk>
void find_positions(const Surface wider, const Walk walk, int64_t line, int64_t width,
                    uint32_t* __restrict offsets, int32_t* __restrict phases) {
  const uint64_t right = (wider.width - 2 * kMargin) << kPositionBits;
  const uint64_t bottom = (wider.height - 2 * kMargin) << kPositionBits;
  const uint32_t stride = wider.stride;
  walk.along(line, width, [&](uint64_t x, uint64_t y) {
    const bool inside = (x < right) & (y < bottom);
    const uint32_t left = (x + kToFirstTap) >> kPositionBits, top = (y + kToFirstTap) >> kPositionBits;
    const uint32_t across = uint32_t(x + kToFirstTap) >> kPhaseShift,
                   down = uint32_t(y + kToFirstTap) >> kPhaseShift;
    *offsets++ = inside ? top * stride + left * uint32_t{kRgb} : 0;
    *phases++ = inside ? across | down << kPhaseBits : -1;
  });
}

// The first two weights of each pixel, and the last two, as pairs of words.
struct PairedWeights {
  Vec pairs[2];
};

template <bool kIsCubic>
TENSORYARD_AVX512_INLINE PairedWeights paired_weights(Ints phases) {
  const std::array<Ints, kTaps> weights = weights_at<kIsCubic>(phases & ((1 << kPhaseBits) - 1));
  const auto& [a, b, c, d] = weights;
  return {{Vec(a & 0xFFFF) | _mm512_slli_epi32(Vec(b), 16), Vec(c & 0xFFFF) | _mm512_slli_epi32(Vec(d), 16)}};
}

// Gives every element of a quarter the value of its element kElement.
template <int kElement>
TENSORYARD_AVX512_INLINE Vec spread(Vec values) {
  return _mm512_shuffle_epi32(values, static_cast<_MM_PERM_ENUM>(kElement * 0b01'01'01'01));
}

// Quarter q has the red, green and blue of pixel 4 q + kElement.
template <int kElement>
TENSORYARD_AVX512_INLINE Ints sum_pixels(const uint8_t* row, int64_t stride, const uint32_t* offsets,
                                         const PairedWeights& across, const PairedWeights& down) {
  const Vec left =
      _mm512_broadcast_i32x4(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
  const Vec right =
      _mm512_broadcast_i32x4(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
  Vec rows[kTaps];
#pragma GCC unroll 4
  for (int y = 0; y < kTaps; ++y, row += stride) {
    Vec pixels = _mm512_castsi128_si512(load_quarter(row + offsets[kElement]));
    pixels = _mm512_inserti32x4(pixels, load_quarter(row + offsets[4 + kElement]), 1);
    pixels = _mm512_inserti32x4(pixels, load_quarter(row + offsets[8 + kElement]), 2);
    pixels = _mm512_inserti32x4(pixels, load_quarter(row + offsets[12 + kElement]), 3);
    const Ints sum =
        Ints(_mm512_madd_epi16(_mm512_shuffle_epi8(pixels, left), spread<kElement>(across.pairs[0])));
    rows[y] =
        Vec(add_word_products(sum, _mm512_shuffle_epi8(pixels, right), spread<kElement>(across.pairs[1])));
  }
  Ints sums{};
  for (int pair = 0; pair < 2; ++pair) {
    // The middle 16 bits of two rows' sums, side by side.
    const Vec words = _mm512_shrdi_epi32(_mm512_slli_epi32(rows[2 * pair], 16 - kDroppedBits),
                                         _mm512_srli_epi32(rows[2 * pair + 1], kDroppedBits), 16);
    sums = add_word_products(sums, words, spread<kElement>(down.pairs[pair]));
  }
  return sums >> kSumBits;
}

constexpr auto kWithoutFourthBytes = [] {
  std::array<uint8_t, sizeof(Vec)> order{};
  for (int i = 0; i < kLanes * kRgb; ++i) order[i] = i / kRgb * 4 + i % kRgb;
  return order;
}();

template <bool kIsCubic>
TENSORYARD_AVX512 __attribute__((flatten)) void sum_row(const Surface wider, const Positions positions,
                                                        Colour fill, int64_t width, uint8_t* out) {
  const Vec filling = _mm512_set1_epi32(fill[0] | fill[1] << 8 | fill[2] << 16);
  for (int64_t x = 0; x < width; x += kLanes) {
    const Ints phases = Ints(load(positions.phases + x));
    const __mmask16 outside = _mm512_movepi32_mask(Vec(phases));
    Vec pixels = filling;
    if (outside != 0xFFFF) {
      const PairedWeights across = paired_weights<kIsCubic>(phases),
                          down = paired_weights<kIsCubic>(phases >> kPhaseBits);
      const uint32_t* const offsets = positions.offsets + x;
      pixels = _mm512_packus_epi16(pack(sum_pixels<0>(wider.data, wider.stride, offsets, across, down),
                                        sum_pixels<1>(wider.data, wider.stride, offsets, across, down)),
                                   pack(sum_pixels<2>(wider.data, wider.stride, offsets, across, down),
                                        sum_pixels<3>(wider.data, wider.stride, offsets, across, down)));
      pixels = _mm512_mask_mov_epi32(pixels, outside, filling);
    }
    _mm512_mask_storeu_epi8(out + x * kRgb, first_bytes(std::min<int64_t>(kLanes, width - x) * kRgb),
                            _mm512_permutexvar_epi8(load(&kWithoutFourthBytes), pixels));
  }
}

}  // namespace

void warp_rows(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch) {
  constexpr int64_t kMaxWidth =
      1 << 16;  // The positions of a long thin image are larger than the image itself.
  if (out.width > kMaxWidth || wider.stride * wider.height > INT32_MAX)
    return avx2::warp_rows(wider, step, out, scratch);
  const int64_t room = round_up(out.width, kLanes);
  const Positions positions{scratch.take<uint32_t>(room), scratch.take<int32_t>(room)};
  std::fill_n(positions.offsets, room, 0);
  std::fill_n(positions.phases, room, -1);
  const auto sum = Interpolation{step.mode} == Interpolation::kBicubic ? sum_row<true> : sum_row<false>;
  const Colour fill = colour_of(step);
  with_walk(step, kPositionBits, [&](const auto& walk) {
    for (int64_t line = 0; line < out.height; ++line) {
      run_inlined([&] { find_positions(wider, walk, line, out.width, positions.offsets, positions.phases); });
      sum(wider, positions, fill, out.width, out.row(line));
    }
  });
}

}  // namespace tensoryard::avx512
