// A frame's Huffman codes for AVX2, whose lanes look up each step in memory.
#pragma once

#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx2::jpeg {

constexpr int kWidth = sizeof(Vec) / sizeof(uint32_t);  // Lanes in a vector.
constexpr int kStepsPerRound = kWindowBits / kMaxStepBits;

// A lane's state is one byte, so that a byte shuffle can look up the next one. Its low three bits say which
// block of the MCU the lane is in, and the bit above is set for the lookup when that block has just ended.
// The byte is the second of 32 bits, where its high half reads as the offset of the next root table.
constexpr int kStateShift = 8;
constexpr int kBlockMask = 7, kBlockEnded = 8;
constexpr int kRootMask = 7 * HuffmanTables::kRootSpacing;
static_assert(HuffmanTables::kRootSpacing == 16 << kStateShift);

struct Codes final : LaneCodes {
  // Two vectors, so that one works while the other waits for its lookups.
  int lane_count() const override { return 2 * kWidth; }
  TENSORYARD_AVX2 uint32_t decode(Lanes& lanes) const override;
  TENSORYARD_AVX2 void scout(Survey& survey) const override;

  HuffmanTables huffman;
  uint8_t transitions[sizeof(Vec)] = {};  // The same 16 for each half of a vector.
};

}  // namespace tensoryard::avx2::jpeg
