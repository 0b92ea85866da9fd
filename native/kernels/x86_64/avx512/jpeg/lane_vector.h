// 32 Huffman decoders in the 16-bit elements of AVX-512 vectors, as image/jpeg/lanes.h describes them.
//
// A round loads 64 bits for each lane, and takes as many steps as those usually hold. A lane that runs out of
// bits or of work goes on reading nonsense, so that no step waits for that test, but keeps none of it.
#pragma once

#include <algorithm>

#include "words.h"

namespace tensoryard::avx512::jpeg {

constexpr int kStepsPerRound = 8;

// The next 64 bits of each lane.
struct Window {
  Words words[4];

  // From the bytes at these offsets.
  TENSORYARD_AVX512_INLINE void fill(const uint8_t* input, const uint32_t (&offsets)[kLanes]) {
    Vec rows[8];  // Quarter q of row i is for lane 8 q + i.
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const auto at = [&](int q) { return reinterpret_cast<const __m128i*>(input + offsets[8 * q + i]); };
      rows[i] = _mm512_castsi128_si512(_mm_loadu_si128(at(0)));
      rows[i] = _mm512_inserti32x4(rows[i], _mm_loadu_si128(at(1)), 1);
      rows[i] = _mm512_inserti32x4(rows[i], _mm_loadu_si128(at(2)), 2);
      rows[i] = _mm512_inserti32x4(rows[i], _mm_loadu_si128(at(3)), 3);
    }
    Vec twos[4], fours[2][2];
    for (int i = 0; i < 4; ++i) twos[i] = _mm512_unpacklo_epi16(rows[2 * i], rows[2 * i + 1]);
    for (int i = 0; i < 2; ++i) {
      fours[0][i] = _mm512_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
      fours[1][i] = _mm512_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
    }
    for (int i = 0; i < 4; ++i) {
      const Vec word = i % 2 ? _mm512_unpackhi_epi64(fours[i / 2][0], fours[i / 2][1])
                             : _mm512_unpacklo_epi64(fours[i / 2][0], fours[i / 2][1]);
      words[i] = Words(_mm512_shldi_epi16(word, word, 8));  // From big-endian.
    }
  }

  // 0 to 15 bits. What comes in at the end means nothing.
  TENSORYARD_AVX512_INLINE void drop(Words bits) {
    for (int i = 0; i < 4; ++i) words[i] = shift_left(words[i], words[std::min(i + 1, 3)], bits);
  }

  // All of the first word but 0 to 15 bits.
  TENSORYARD_AVX512_INLINE void drop_all_but(Words bits) {
    for (int i = 0; i < 4; ++i) words[i] = shift_right(words[i], words[std::min(i + 1, 3)], bits);
  }
};

// What a step found.
struct Found {
  Words number, value;  // An end of block finds a zero, for some coefficient that is left.
  Words soundness;      // 0 for bits that are no symbol, and for a run that leaves the block.
};

struct Place {
  Words bits;   // From the start of the window.
  Words next;   // The number of the first coefficient that is not yet passed.
  Words block;  // The key of its place in the MCU.

  TENSORYARD_AVX512_INLINE Mask starts_block(Mask lanes = ~Mask{}) const {
    return _mm512_mask_testn_epi16_mask(lanes, Vec(next), Vec(all<kBlockSize - 1>));
  }
};

class LaneVector {
 public:
  Vec positions[2];  // 32 bits for each lane, between rounds.
  Place kept;        // After the last step that counts.
  Mask going;        // The lanes whose steps still count.

  TENSORYARD_AVX512_INLINE void start_round(const Codes& codes, const uint8_t* input) {
    uint32_t offsets[kLanes];
    for (int h = 0; h < 2; ++h) store_in_halves(offsets + h * kLanes / 2, _mm512_srli_epi32(positions[h], 3));
    asm("" : "+m"(offsets));  // Or compilers extract the elements, which is slower.
    window_.fill(input, offsets);
    const Vec low_half = _mm512_castsi256_si512(_mm512_cvtepi32_epi16(positions[0]));
    kept.bits = Words(_mm512_inserti64x4(low_half, _mm512_cvtepi32_epi16(positions[1]), 1)) % 8;
    window_.drop(kept.bits);
    now_ = kept;
    code_ = look_up(codes.dc_code, kept.block);
    code_ = select(kept.starts_block(), code_, ac_code());
  }

  TENSORYARD_AVX512_INLINE void end_round() {
    const __m256i halves[2] = {_mm512_castsi512_si256(Vec(kept.bits)),
                               _mm512_extracti64x4_epi64(Vec(kept.bits), 1)};
    for (int h = 0; h < 2; ++h) {
      const Vec start = _mm512_and_si512(positions[h], _mm512_set1_epi32(~7));
      positions[h] = _mm512_add_epi32(start, _mm512_cvtepu16_epi32(halves[h]));
    }
  }

  TENSORYARD_AVX512_INLINE Found step(const Codes& codes) {
    const Words is_word = excess(look_up(codes.last_limit, code_), window_.words[0]);
    const Words symbol = read_word(codes);
    const Words value = read_value(symbol);

    // Runs are compared as symbols, so that the next code is known sooner.
    const Words last = now_.next | all<kBlockSize - 1>, run_to_last = (last - now_.next) << 4;
    const Words goes_on = sign(symbol - min(run_to_last, all<kNoSymbol>));
    const Words number = min(now_.next + (symbol >> 4), last);
    now_.next = select(goes_on, number, last) + all<1>;
    code_ = select(goes_on, ac_code(), look_up(codes.next_dc_code, now_.block));
    now_.block = select(goes_on, now_.block, look_up(codes.next_block, now_.block));

    going = less(now_.bits, all<64 + 1>, going);
    kept = {select(going, now_.bits, kept.bits), select(going, now_.next, kept.next),
            select(going, now_.block, kept.block)};

    // With 1 added, kEndOfBlock wraps round to 0 and always fits, and kNoSymbol never does.
    const Words wrapped = Words(_mm512_add_epi8(Vec(symbol), Vec(all<1>)));
    const Words fits = excess(min(run_to_last + all<16 + 1>, all<0xFF>), wrapped);
    return {number, value, min(is_word, fits)};
  }

 private:
  TENSORYARD_AVX512_INLINE Words ac_code() const { return code_ | all<0x0101>; }

  // Appends two bits to `index`: the number of negative differences, which are the first ones.
  TENSORYARD_AVX512_INLINE static Words append_count(Words index, Words first, Words second, Words third) {
    const Vec with_high_bit = _mm512_shldi_epi16(Vec(index), Vec(second), 1);
    return Words(_mm512_shldi_epi16(with_high_bit, Vec(first ^ second ^ third), 1));
  }

  // Gives the symbol. Bits that are no word give any.
  TENSORYARD_AVX512_INLINE Words read_word(const Codes& codes) {
    const Words bits = window_.words[0], half = bits >> 1;
    const Words quarter = append_count(code_, half - look_up(codes.quarter_limits[0], code_),
                                       half - look_up(codes.quarter_limits[1], code_),
                                       half - look_up(codes.quarter_limits[2], code_));
    const Words entry =
        append_count(quarter, half - look_up(codes.limits[0], quarter),
                     half - look_up(codes.limits[1], quarter), half - look_up(codes.limits[2], quarter));
    const Words spare = entry & all<15>;
    window_.drop_all_but(entry);
    now_.bits += all<kMaxCodeLength> - spare;

    const Words word = Words(_mm512_srlv_epi16(Vec(bits), Vec(spare)));
    const Words place =
        ((word + look_up_page(codes.bases, entry)) & all<0xFF>)+look_up(codes.first_symbol, code_);
    Words symbol = look_up_page(codes.symbols, place), rest = place;
    for (int page = Codes::kPage; page < codes.symbol_count; page += Codes::kPage) {
      rest -= all<Codes::kPage>;
      symbol = select(sign(rest), symbol, look_up_page(codes.symbols + page, place));
    }
    return symbol & all<0xFF>;
  }

  // A value whose first bit is 0 is negative, and is stored plus 2^size - 1.
  TENSORYARD_AVX512_INLINE Words read_value(Words symbol) {
    static constexpr SmallTable kSizes = {{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 0, 0, 0, 0}};
    const Words bits = window_.words[0], size = look_up(kSizes, symbol & all<15>);
    window_.drop(size);
    now_.bits += size;
    const Words negative = ~sign(bits);
    return shift_left(negative, bits, size) - negative;
  }

  Window window_;
  Place now_;
  Words code_;  // The key of the next word's.
};

}  // namespace tensoryard::avx512::jpeg
