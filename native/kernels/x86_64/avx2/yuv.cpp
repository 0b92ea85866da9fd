#include "image/yuv.h"

#include <algorithm>
#include <array>

#include "entries.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

constexpr int64_t kGroup = 16;  // Pixels at a time.

// For 16 bytes of eight RGB pixels, from the byte `first` on: where each is in (8 reds, 8 greens), or in the
// blues.
constexpr std::array<int8_t, 32> interleaving(int first, bool of_blues) {
  std::array<int8_t, 32> places{};
  for (int at = 0; at < 32; ++at) {
    const int pixel = (first + at % 16) / 3, channel = (first + at % 16) % 3;
    places[at] = (channel == 2) == of_blues ? channel % 2 * 8 + pixel : -1;
  }
  return places;
}

template <int kFirst>
TENSORYARD_AVX2_INLINE Vec interleaved(Vec reds_and_greens, Vec blues) {
  static constexpr auto kOfPairs = interleaving(kFirst, false), kOfBlues = interleaving(kFirst, true);
  return _mm256_or_si256(_mm256_shuffle_epi8(reds_and_greens, load(kOfPairs.data())),
                         _mm256_shuffle_epi8(blues, load(kOfBlues.data())));
}

// One channel of 16 pixels, from their luma and from 8 pairs of (Cb, Cr).
TENSORYARD_AVX2_INLINE Vec channel_of(Vec luma, Vec chroma, Vec factors, Vec bias) {
  static_assert(YuvFactors::kFineBits - YuvFactors::kSumBits == 8, "the shuffle drops one byte");
  const Vec middles_twice =
      in_both_halves(_mm_setr_epi8(1, 2, 1, 2, 5, 6, 5, 6, 9, 10, 9, 10, 13, 14, 13, 14));
  const Vec terms = _mm256_add_epi32(_mm256_madd_epi16(chroma, factors), bias);
  return _mm256_srai_epi16(_mm256_add_epi16(luma, _mm256_shuffle_epi8(terms, middles_twice)),
                           YuvFactors::kSumBits);
}

// Needs half-wide chroma, and an even width of kGroup or more.
TENSORYARD_AVX2 void convert_row(const uint8_t* y, const uint8_t* u, const uint8_t* v, int64_t width,
                                 const YuvFactors& factors, uint8_t* out) {
  const Vec to_red = factor_pair(0, factors.red_v), to_green = factor_pair(factors.green_u, factors.green_v);
  const Vec to_blue = factor_pair(factors.blue_u, 0);
  const Vec bias = _mm256_set1_epi32(factors.bias), to_luma = _mm256_set1_epi16(factors.luma);
  for (int64_t next = 0; next < width; next += kGroup) {
    const int64_t x = std::min(next, width - kGroup);  // The last group may overlap the one before.
    const Vec levels = _mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(y + x)));
    const Vec luma = _mm256_mulhi_epu16(_mm256_slli_epi16(levels, 8), to_luma);
    const __m128i pairs = _mm_unpacklo_epi8(_mm_loadu_si64(u + x / 2), _mm_loadu_si64(v + x / 2));
    const Vec chroma = _mm256_sub_epi16(_mm256_cvtepu8_epi16(pairs), _mm256_set1_epi16(128));
    const Vec reds_and_greens =
        _mm256_packus_epi16(channel_of(luma, chroma, to_red, bias), channel_of(luma, chroma, to_green, bias));
    const Vec blue = channel_of(luma, chroma, to_blue, bias), blues = _mm256_packus_epi16(blue, blue);
    // Each half makes 24 bytes, as two stores that overlap.
    uint8_t* pixels = out + 3 * x;
    store_halves(pixels, pixels + 24, interleaved<0>(reds_and_greens, blues));
    store_halves(pixels + 8, pixels + 32, interleaved<8>(reds_and_greens, blues));
  }
}

}  // namespace

void yuv_to_rgb(const YuvFrame& frame, uint8_t* out) {
  if (!frame.is_half_wide || frame.width % 2 || frame.width < kGroup) return yuv_to_rgb_portable(frame, out);
  const YuvFactors factors = factors_of(frame);
  for (int64_t row = 0; row < frame.height; ++row) {
    const int64_t chroma_row = frame.is_half_high ? row / 2 : row;
    convert_row(frame.y.row(row), frame.u.row(chroma_row), frame.v.row(chroma_row), frame.width, factors,
                out + row * frame.width * 3);
  }
}

}  // namespace tensoryard::avx2
