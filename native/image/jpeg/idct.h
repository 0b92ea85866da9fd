// The inverse DCT: libjpeg's accurate integer method (JDCT_ISLOW), with the same result bit for bit.
//
// The kernel inverse_dct() turns the MCUs in columns [begin, end) of a row into samples, and zeroes their
// blocks. Each DC value is a difference from the component's predictor.
#pragma once

#include "markers.h"

namespace tensoryard::image::jpeg {

constexpr int kFactorBits = 13;
constexpr int kKeptBits = 2;  // Of fraction, between the two passes.
constexpr int kFirstShift = kFactorBits - kKeptBits;
constexpr int kSecondShift = kFactorBits + kKeptBits + 3;  // Two passes also scale by 8.

// Output i of the 8-point transform is even[i] + odd[i], and output 7 - i is even[i] - odd[i]. These are the
// factors of frequencies 0 and 4, of 2 and 6, and of 1, 3, 5 and 7: sqrt(2) cos((2i + 1) u pi / 16) << 13.
// libjpeg reaches them as sums of rounded constants, which is why some are off by one.
constexpr int kOne = 1 << kFactorBits;
constexpr int kEven[2][2] = {{10703, 4433}, {4433, -10704}};
constexpr int kOdd[4][4] = {{11363, 9633, 6437, 2260},
                            {9633, -2259, -11362, -6436},
                            {6437, -11362, 2261, 9633},
                            {2260, -6436, 9633, -11363}};

// 64 coefficients, in the order that the transform multiplies them: see kSlots.
struct alignas(64) Block {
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

}  // namespace tensoryard::image::jpeg
