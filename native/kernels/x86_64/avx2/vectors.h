// Short names for the AVX2 kernels.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "target.h"

namespace tensoryard::avx2 {

using Vec = __m256i;  // Two halves of 16 bytes. Shuffles, packs and unpacks work within each half.

TENSORYARD_AVX2_INLINE Vec load(const void* from) {
  return _mm256_loadu_si256(static_cast<const Vec*>(from));
}
TENSORYARD_AVX2_INLINE void store(void* to, Vec value) { _mm256_storeu_si256(static_cast<Vec*>(to), value); }

TENSORYARD_AVX2_INLINE Vec load_halves(const void* low, const void* high) {
  return _mm256_loadu2_m128i(static_cast<const __m128i*>(high), static_cast<const __m128i*>(low));
}

TENSORYARD_AVX2_INLINE void store_halves(void* low, void* high, Vec value) {
  _mm256_storeu2_m128i(static_cast<__m128i*>(high), static_cast<__m128i*>(low), value);
}

TENSORYARD_AVX2_INLINE Vec in_both_halves(__m128i half) { return _mm256_broadcastsi128_si256(half); }

// In each half, two 32-bit elements of `a` and then the same two of `b`.
constexpr int kEvenElements = 0b10'00'10'00, kOddElements = 0b11'01'11'01;
template <int kChoice>
TENSORYARD_AVX2_INLINE Vec pick(Vec a, Vec b) {
  return _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(a), _mm256_castsi256_ps(b), kChoice));
}

// The factors for _mm256_madd_epi16 to compute a * first + b * second from interleaved (a, b).
TENSORYARD_AVX2_INLINE Vec factor_pair(int first, int second) {
  return _mm256_set1_epi32(static_cast<uint32_t>(second) << 16 | static_cast<uint16_t>(first));
}

// Moves bytes between 0..255 and -128..127, in either direction.
TENSORYARD_AVX2_INLINE Vec flip_sign(Vec bytes) { return _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)); }

}  // namespace tensoryard::avx2
