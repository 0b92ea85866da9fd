// A frame's Huffman codes for AVX-512, in tables so small that shuffles look them up for 32 lanes at once.
//
// A code's words count upwards, and the longer ones come later. So a word's length follows from comparing the
// next 16 bits with the code's limits, where the words of each length end. Three comparisons choose a quarter
// of the 16 lengths, and three more one of its four. The word then gives the place of its symbol.
#pragma once

#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx512::jpeg {

constexpr int kLanes = sizeof(Vec) / sizeof(uint16_t);

// A symbol is a run of zeros in its high four bits and a size in the low four, or one of these.
constexpr uint8_t kNoSymbol = 0xFE, kEndOfBlock = 0xFF;

// Eight 16-bit numbers for the fastest shuffle, which moves bytes. It finds number i by key(i).
struct SmallTable {
  static constexpr int kSize = 8;
  static constexpr uint16_t key(int i) { return i | (kSize + i) << 8; }

  void set(int i, uint16_t value) { bytes[i] = value, bytes[kSize + i] = value >> 8; }

  uint8_t bytes[2 * kSize];
};

// Code 2 c is the DC code of component c, and the next is its AC code. Lengths are counted down from 16, as
// the bits that a word leaves spare.
struct Codes final : LaneCodes {
  static constexpr int kPage = 2 * sizeof(Vec);  // Bytes that one shuffle reaches.

  int lane_count() const override { return kLanes; }
  TENSORYARD_AVX512 uint32_t decode(Lanes& lanes) const override;
  TENSORYARD_AVX512 void scout(Survey& survey) const override;

  // The limits between quarters, by code, and within each, by 4 * code + quarter. They are halved, so that
  // the sign of a difference compares.
  alignas(Vec) uint16_t limits[3][4 * SmallTable::kSize];
  uint8_t bases[kPage];  // By 16 * code + spare bits: turns a word into its number in the code, modulo 256.
  uint8_t symbols[2 * kMaxComponents * 256];
  SmallTable quarter_limits[3];
  SmallTable last_limit, first_symbol;           // By code. No word reaches this limit, which is not halved.
  SmallTable dc_code, next_block, next_dc_code;  // By block of the MCU. Each gives a key.
  int symbol_count;
};

}  // namespace tensoryard::avx512::jpeg
