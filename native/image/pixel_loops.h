// Colour arithmetic, written once: for one value, which compilers vectorise well on Arm, and for the eight
// lanes of an AVX2 vector, where they lose most of the time in moving bytes.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "kernels.h"
#include "picture.h"

#ifdef TENSORYARD_AVX2
#include "avx2.h"
#pragma GCC diagnostic ignored "-Wpsabi"  // Vectors pass only between functions that are inlined.
#endif

namespace tensoryard::image {

inline float to_float(int32_t value) { return value; }
inline int32_t truncated(float value) { return value; }
inline int32_t magnitude(int32_t value) { return std::abs(value); }

template <typename Int>
Int lower(const Int& a, const Int& b) {
  return a < b ? a : b;
}

template <typename Int>
Int higher(const Int& a, const Int& b) {
  return a > b ? a : b;
}

inline uint8_t clamped(int32_t level) { return std::clamp(level, 0, 255); }

#ifdef TENSORYARD_AVX2
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Floats = float __attribute__((vector_size(sizeof(Vec))));
constexpr int64_t kLanes = sizeof(Ints) / sizeof(int32_t);

inline Floats to_float(const Ints& values) { return __builtin_convertvector(values, Floats); }
inline Ints truncated(const Floats& values) { return __builtin_convertvector(values, Ints); }
inline Ints magnitude(const Ints& values) { return values < 0 ? -values : values; }

// Each half of a vector has four pixels: the first half in its bytes 0 to 11, and the second in 4 to 15.
template <int kChannel>
TENSORYARD_AVX2_INLINE Ints channel_of(Vec pixels) {
  const Vec first_bytes = _mm256_setr_epi32(0, 3, 6, 9, 4, 7, 10, 13);
  return Ints(_mm256_shuffle_epi8(pixels, _mm256_add_epi32(first_bytes, _mm256_set1_epi32(kChannel - 256))));
}

// These return how many they have done, which is all but the last few.
template <bool kWrite, typename Visit>
TENSORYARD_AVX2 __attribute__((flatten)) int64_t visit_pixels_avx2(uint8_t* pixels, int64_t count,
                                                                   Visit visit, int32_t& sum) {
  Ints sums{};
  const Vec interleave = in_both_halves(_mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0));
  int64_t done = 0;
  for (; done + kLanes <= count; done += kLanes, pixels += kLanes * kRgb) {
    const Vec bytes = load_halves(pixels, pixels + 8);
    Ints r = channel_of<0>(bytes), g = channel_of<1>(bytes), b = channel_of<2>(bytes);
    visit(r, g, b);
    if (!kWrite) {
      sums += r;
      continue;
    }
    Vec packed = _mm256_packus_epi16(_mm256_packs_epi32(Vec(r), Vec(g)), _mm256_packs_epi32(Vec(b), Vec(b)));
    packed = _mm256_shuffle_epi8(packed, interleave);
    packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
    _mm_storeu_si128(reinterpret_cast<__m128i_u*>(pixels), _mm256_castsi256_si128(packed));
    _mm_storeu_si64(pixels + 16, _mm256_extracti128_si256(packed, 1));
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return done;
}

template <typename Change>
TENSORYARD_AVX2 __attribute__((flatten)) int64_t change_levels_avx2(uint8_t* levels, int64_t count,
                                                                    Change change) {
  int64_t done = 0;
  for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
    const Vec bytes = load(levels + done), zero = _mm256_setzero_si256();
    const Vec low = _mm256_unpacklo_epi8(bytes, zero), high = _mm256_unpackhi_epi8(bytes, zero);
    Ints parts[] = {Ints(_mm256_unpacklo_epi16(low, zero)), Ints(_mm256_unpackhi_epi16(low, zero)),
                    Ints(_mm256_unpacklo_epi16(high, zero)), Ints(_mm256_unpackhi_epi16(high, zero))};
    for (Ints& part : parts) change(part);
    store(levels + done, _mm256_packus_epi16(_mm256_packs_epi32(Vec(parts[0]), Vec(parts[1])),
                                             _mm256_packs_epi32(Vec(parts[2]), Vec(parts[3]))));
  }
  return done;
}
#endif

template <bool kWrite, typename Visit>
int32_t visit_pixels(const Surface& canvas, Visit visit) {
  uint8_t* const pixels = canvas.data;
  const int64_t count = canvas.width * canvas.height;
  int64_t done = 0;
  int32_t sum = 0;
#ifdef TENSORYARD_AVX2
  if (use_avx2()) done = visit_pixels_avx2<kWrite>(pixels, count, visit, sum);
#endif
  for (int64_t i = done * kRgb; i < count * kRgb; i += kRgb) {
    int32_t r = pixels[i], g = pixels[i + 1], b = pixels[i + 2];
    visit(r, g, b);
    if (kWrite) {
      pixels[i] = clamped(r), pixels[i + 1] = clamped(g), pixels[i + 2] = clamped(b);
    } else {
      sum += r;
    }
  }
  return sum;
}

// Calls measure(r, g, b), with int32_t or Ints, and adds up what it leaves in r.
template <typename Measure>
int32_t sum_over_pixels(const Surface& canvas, Measure measure) {
  return visit_pixels<false>(canvas, measure);
}

// Calls change(r, g, b), and clamps and stores what it leaves in them.
template <typename Change>
void change_pixels(const Surface& canvas, Change change) {
  visit_pixels<true>(canvas, change);
}

// The same with change(level), for an edit that treats all channels alike.
template <typename Change>
void change_levels(const Surface& canvas, Change change) {
  uint8_t* const levels = canvas.data;
  int64_t done = 0;
  const int64_t count = canvas.width * canvas.height * kRgb;
#ifdef TENSORYARD_AVX2
  if (use_avx2()) done = change_levels_avx2(levels, count, change);
#endif
  for (int64_t i = done; i < count; ++i) {
    int32_t level = levels[i];
    change(level);
    levels[i] = clamped(level);
  }
}

}  // namespace tensoryard::image
