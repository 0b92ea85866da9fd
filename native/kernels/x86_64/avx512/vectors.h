// Short names for the AVX-512 kernels.
#pragma once

// GCC 12 warns of the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "target.h"

namespace tensoryard::avx512 {

using Vec = __m512i;  // Four quarters of 16 bytes. Shuffles, packs and unpacks work within each quarter.

TENSORYARD_AVX512_INLINE Vec load(const void* from) { return _mm512_loadu_si512(from); }
TENSORYARD_AVX512_INLINE void store(void* to, Vec value) { _mm512_storeu_si512(to, value); }

TENSORYARD_AVX512_INLINE __m128i load_quarter(const uint8_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from));
}

constexpr __mmask64 kOddBytes = 0xAAAA'AAAA'AAAA'AAAA;

// `count` is at most 64.
TENSORYARD_AVX512_INLINE __mmask64 first_bytes(int64_t count) { return _bzhi_u64(~0ull, count); }

// Moves bytes between 0..255 and -128..127, in either direction.
TENSORYARD_AVX512_INLINE Vec flip_sign(Vec bytes) { return bytes ^ _mm512_set1_epi8(-128); }

// GCC copies a sum twice in every round of a loop, unless it has the type of its elements.
using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
using Words = int16_t __attribute__((vector_size(sizeof(Vec))));

// Adds to each 32-bit sum the products of its two words, or of its four bytes.
TENSORYARD_AVX512_INLINE Ints add_word_products(Ints sums, Vec a, Vec b) {
  return Ints(_mm512_dpwssd_epi32(Vec(sums), a, b));
}
TENSORYARD_AVX512_INLINE Ints add_byte_products(Ints sums, Vec unsigned_bytes, Vec signed_bytes) {
  return Ints(_mm512_dpbusd_epi32(Vec(sums), unsigned_bytes, signed_bytes));
}

// Saturates to 16 bits. Each quarter has four of `a` and then four of `b`.
TENSORYARD_AVX512_INLINE Vec pack(Ints a, Ints b) { return _mm512_packs_epi32(Vec(a), Vec(b)); }

// The factors that make a * first + b * second from interleaved words (a, b).
TENSORYARD_AVX512_INLINE Vec factor_pair(int first, int second) {
  return _mm512_set1_epi32(static_cast<uint32_t>(second) << 16 | static_cast<uint16_t>(first));
}

}  // namespace tensoryard::avx512
