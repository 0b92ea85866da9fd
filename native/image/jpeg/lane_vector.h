// Eight Huffman decoders in AVX2 vectors, as lanes.h describes them. Include it only where TENSORYARD_AVX2 is
// defined.
#pragma once

#include <algorithm>

#include "../avx2.h"
#include "bits.h"
#include "huffman.h"

namespace tensoryard::image::jpeg {

constexpr int kWidth = sizeof(Vec) / sizeof(uint32_t);  // Lanes in a vector.

// A lane's state is one byte, so that a byte shuffle can look up the next one. Its low three bits say which
// block of the MCU the lane is in, and the bit above is set for the lookup when that block has just ended.
// The byte is the second of 32 bits, where its high half reads as the offset of the next root table.
constexpr int kStateShift = 8;
constexpr int kBlockEnded = 8;
constexpr int kRootMask = 7 * HuffmanTables::kRootSpacing;
static_assert(HuffmanTables::kRootSpacing == 16 << kStateShift);

constexpr uint8_t make_state(int block, int root) { return root >> kStateShift | block; }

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

// Fills the same 16 transitions for each half of a vector, and returns the state at the start of an MCU.
inline uint32_t make_transitions(const Frame& frame, const HuffmanTables& huffman,
                                 uint8_t (&transitions)[32]) {
  std::ranges::fill(transitions, 0);
  for (int block = 0; block < frame.blocks_per_mcu(); ++block) {
    const int next = (block + 1) % frame.blocks_per_mcu();
    transitions[block] = make_state(block, huffman.ac[frame.component_of(block)]);
    transitions[block + kBlockEnded] = make_state(next, huffman.dc[frame.component_of(next)]);
  }
  std::copy_n(transitions, 16, transitions + 16);
  return make_state(0, huffman.dc[0]) << kStateShift;
}

// The low 16 bits of each element from `low`, and the high 16 from `high`.
TENSORYARD_AVX2_INLINE Vec join(Vec low, Vec high) { return _mm256_blend_epi16(low, high, 0b10101010); }

struct LaneVector {
  Vec position, latest, state;
  Vec high, low;      // The bits from `position` on.
  Vec step, escaped;  // The step taken last...
  Vec number, value;  // ...and the coefficient that it found.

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
    latest = _mm256_min_epi32(_mm256_add_epi32(latest, advance()), block_end);
    number = _mm256_max_epi32(latest, next);
    const Vec ended =
        _mm256_and_si256(_mm256_cmpeq_epi32(latest, block_end), all(kBlockEnded << kStateShift));
    state = _mm256_shuffle_epi8(transitions, _mm256_or_si256(state, ended));
  }
};

}  // namespace tensoryard::image::jpeg
