// Eight Huffman decoders in AVX2 vectors, as image/jpeg/lanes.h describes them.
#pragma once

#include "../vectors.h"
#include "codes.h"

namespace tensoryard::avx2::jpeg {

TENSORYARD_AVX2_INLINE Vec all(int value) { return _mm256_set1_epi32(value); }

// A vector's elements by way of memory. The barrier keeps compilers from extracting them, which is slower.
struct Elements {
  alignas(32) uint32_t at[kWidth] = {};

  TENSORYARD_AVX2_INLINE void set(Vec vector) {
    store(at, vector);
    asm("" : "+m"(at));
  }
};

// By hand, because the gather instruction is slow on AMD's CPUs and on many of Intel's.
TENSORYARD_AVX2_INLINE Vec gather(const Step* steps, const Elements& index) {
  Vec parts[kWidth];
  for (int i = 0; i < kWidth; ++i) parts[i] = all(std::bit_cast<int32_t>(steps[index.at[i]]));
  for (int i = 0; i < kWidth; i += 2) parts[i] = _mm256_blend_epi32(parts[i], parts[i + 1], 0b10101010);
  for (int i = 0; i < kWidth; i += 4) parts[i] = _mm256_blend_epi32(parts[i], parts[i + 2], 0b11001100);
  return _mm256_blend_epi32(parts[0], parts[4], 0b11110000);
}

// Eight bytes from each of the offsets 0, 1, 4 and 5, as big-endian 32-bit halves.
TENSORYARD_AVX2_INLINE Vec gather_bits(const uint8_t* input, const uint32_t* offsets) {
  Vec parts[4];
  for (int i = 0; i < 4; ++i) {
    int64_t word;
    std::memcpy(&word, input + offsets[i / 2 * 4 + i % 2], sizeof word);
    parts[i] = _mm256_set1_epi64x(word);
  }
  const Vec words = _mm256_blend_epi32(_mm256_blend_epi32(parts[0], parts[1], 0b11001100),
                                       _mm256_blend_epi32(parts[2], parts[3], 0b11001100), 0b11110000);
  return _mm256_shuffle_epi8(
      words, in_both_halves(_mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12)));
}

// The low 16 bits of each element from `low`, and the high 16 from `high`.
TENSORYARD_AVX2_INLINE Vec join(Vec low, Vec high) { return _mm256_blend_epi16(low, high, 0b10101010); }

struct LaneVector {
  Vec position, latest, state;
  Vec high, low;      // The bits from `position` on.
  Vec step, escaped;  // The step taken last...
  Vec number, value;  // ...the coefficient that it found...
  Vec excess;         // ...and by how much it went past the end of the block.

  TENSORYARD_AVX2_INLINE Vec length() const { return _mm256_srli_epi32(step, 24); }
  TENSORYARD_AVX2_INLINE Vec advance() const {
    return _mm256_and_si256(_mm256_srli_epi32(step, 16), all(0xFF));
  }

  TENSORYARD_AVX2_INLINE void drop(Vec bits) {
    high = _mm256_or_si256(_mm256_sllv_epi32(high, bits),
                           _mm256_srlv_epi32(low, _mm256_sub_epi32(all(32), bits)));
    low = _mm256_sllv_epi32(low, bits);
  }

  TENSORYARD_AVX2_INLINE void refill(const uint8_t* input) {
    Elements offsets;
    offsets.set(_mm256_srli_epi32(position, 3));
    const Vec some = gather_bits(input, offsets.at), others = gather_bits(input, offsets.at + 2);
    high = pick<kEvenElements>(some, others);
    low = pick<kOddElements>(some, others);
    drop(_mm256_and_si256(position, all(7)));
  }

  // Where in the tables the next step is.
  TENSORYARD_AVX2_INLINE Vec next_index() const {
    const Vec root =
        _mm256_or_si256(_mm256_srli_epi32(high, 32 - kRootBits), _mm256_and_si256(state, all(kRootMask)));
    const Vec leaf =
        _mm256_or_si256(_mm256_srli_epi32(high, 32 - kLeafBits), _mm256_and_si256(step, all(0xFFFF)));
    return _mm256_blendv_epi8(root, leaf, escaped);
  }

  // An end of block finds a zero for the block's last coefficient. An escape finds one for the next
  // coefficient, without passing it.
  TENSORYARD_AVX2_INLINE void take(Vec next_step, Vec transitions) {
    step = next_step;
    escaped = _mm256_cmpeq_epi32(advance(), all(Step::kEscape));
    const Vec bits = _mm256_srlv_epi32(high, _mm256_sub_epi32(all(32), length()));
    value = _mm256_andnot_si256(escaped, _mm256_add_epi32(bits, step));
    position = _mm256_add_epi32(position, length());

    const Vec next = _mm256_add_epi32(latest, all(1)), block_end = _mm256_or_si256(next, all(kBlockSize - 1));
    const Vec reached = _mm256_add_epi32(latest, advance());
    latest = _mm256_min_epi32(reached, block_end);
    excess = _mm256_sub_epi32(reached, latest);
    number = _mm256_max_epi32(latest, next);
    const Vec ended =
        _mm256_and_si256(_mm256_cmpeq_epi32(latest, block_end), all(kBlockEnded << kStateShift));
    state = _mm256_shuffle_epi8(transitions, _mm256_or_si256(state, ended));
  }
};

}  // namespace tensoryard::avx2::jpeg
