// Vectors of 32 16-bit numbers, one for each lane.
//
// Intel's CPUs take three cycles to make a mask, and three more to apply it to such a vector. So where the
// next symbol waits for a choice, the sign of a difference makes it.
#pragma once

#include "codes.h"

namespace tensoryard::avx512::jpeg {

using Words = uint16_t __attribute__((vector_size(sizeof(Vec))));
using Mask = __mmask32;  // A bit for each lane.

// Not constant, or GCC builds it again in each step when it runs out of registers.
template <uint16_t kValue>
alignas(Vec) inline constinit Words all = Words{} + kValue;

TENSORYARD_AVX512_INLINE Words load_words(const void* from) { return Words(load(from)); }
TENSORYARD_AVX512_INLINE void store_words(void* to, Words words) { store(to, Vec(words)); }

// For elements that are read one by one soon after, which Intel's CPUs do slowly from a 64-byte store.
TENSORYARD_AVX512_INLINE void store_in_halves(void* to, Vec value) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_castsi512_si256(value));
  _mm256_storeu_si256(static_cast<__m256i*>(to) + 1, _mm512_extracti64x4_epi64(value, 1));
}

TENSORYARD_AVX512_INLINE Words min(Words a, Words b) { return Words(_mm512_min_epu16(Vec(a), Vec(b))); }

// a - b, or 0 if that is negative.
TENSORYARD_AVX512_INLINE Words excess(Words a, Words b) { return Words(_mm512_subs_epu16(Vec(a), Vec(b))); }

// All ones where the highest bit is set.
TENSORYARD_AVX512_INLINE Words sign(Words words) { return Words(_mm512_srai_epi16(Vec(words), 15)); }

// The bits of `a` where `choice` has ones, and the others from `b`.
TENSORYARD_AVX512_INLINE Words select(Words choice, Words a, Words b) {
  return Words(_mm512_ternarylogic_epi32(Vec(b), Vec(a), Vec(choice), 0xD8));
}

TENSORYARD_AVX512_INLINE Words select(Mask choice, Words a, Words b) {
  return Words(_mm512_mask_mov_epi16(Vec(b), choice, Vec(a)));
}

// Those of `lanes` in which a < b.
TENSORYARD_AVX512_INLINE Mask less(Words a, Words b, Mask lanes = ~Mask{}) {
  return _mm512_mask_cmplt_epu16_mask(lanes, Vec(a), Vec(b));
}

// The high 16 bits of the two together after a shift to the left, and the low 16 after one to the right. Only
// the low four bits of each count matter.
TENSORYARD_AVX512_INLINE Words shift_left(Words high, Words low, Words count) {
  return Words(_mm512_shldv_epi16(Vec(high), Vec(low), Vec(count)));
}
TENSORYARD_AVX512_INLINE Words shift_right(Words high, Words low, Words count) {
  return Words(_mm512_shrdv_epi16(Vec(low), Vec(high), Vec(count)));
}

TENSORYARD_AVX512_INLINE Words look_up(const SmallTable& table, Words keys) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table.bytes));
  return Words(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(bytes), Vec(keys)));
}

// By the low five bits of each index.
TENSORYARD_AVX512_INLINE Words look_up(const uint16_t (&table)[kLanes], Words index) {
  return Words(_mm512_permutexvar_epi16(Vec(index), load(table)));
}

// By the low seven bits of each index. The high byte of each result means nothing.
TENSORYARD_AVX512_INLINE Words look_up_page(const uint8_t* page, Words index) {
  return Words(_mm512_permutex2var_epi8(load(page), Vec(index), load(page + sizeof(Vec))));
}

}  // namespace tensoryard::avx512::jpeg
