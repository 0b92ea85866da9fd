// The inverse DCT: libjpeg's accurate integer method (JDCT_ISLOW), with the same result bit for bit.
#pragma once

#include "markers.h"

namespace tensoryard::image::jpeg {

// 64 coefficients, in the order that the transform multiplies them: see kSlots.
struct alignas(32) Block {
  int16_t values[kBlockSize];
};

// For each coefficient in zigzag order, its place in a Block. DC stays first.
//
// Both passes multiply frequencies in the pairs (0, 4), (2, 6), (1, 3), (5, 7). So a block is four vectors,
// each of which interleaves such a pair of rows, with the columns in that order too.
constexpr std::array<uint8_t, kBlockSize> kSlots = [] {
  constexpr int kRank[kBlockSide] = {0, 4, 2, 5, 1, 6, 3, 7};  // Of each frequency in those pairs.
  std::array<uint8_t, kBlockSize> slots{};
  int k = 0;
  for (int diagonal = 0; diagonal < 2 * kBlockSide - 1; ++diagonal) {
    for (int i = 0; i <= diagonal; ++i) {
      const int row = diagonal % 2 ? i : diagonal - i, column = diagonal - row;
      if (row >= kBlockSide || column >= kBlockSide) continue;
      slots[k++] = kRank[row] / 2 * 2 * kBlockSide + kRank[column] * 2 + kRank[row] % 2;
    }
  }
  return slots;
}();

// What becomes of one of the blocks of each MCU.
struct BlockRole {
  Block quantisers;
  int component;
  uint8_t* samples;               // Its top left sample, for the MCU in column 0 of row 0.
  int64_t stride;                 // Bytes from one row of samples to the next...
  int64_t column_step, row_step;  // ...and from MCU to MCU.
};

// Turns the MCUs in columns [begin, end) of a row into samples, and zeroes their blocks. Needs AVX2.
// Each DC value is a difference from the component's predictor.
void inverse_dct(Block* blocks, std::span<const BlockRole> roles, int64_t row, int64_t begin, int64_t end,
                 Predictors predictors);

}  // namespace tensoryard::image::jpeg
