// The colour conversion of resize.h in 16-bit multiplications, with the same results.
#pragma once

#include "image/resize.h"

namespace tensoryard::avx2::colours {

using namespace image;

// Whole multiples of Cb and Cr are added apart, so that the factors fit 16 bits.
constexpr int kOne = 1 << kColourBits;
constexpr int kTwiceCrToRed = (kCrToRed - kOne) / 4, kCbToBlueRest = (kCbToBlue - 2 * kOne) / 2;

constexpr bool short_factors_are_exact() {
  const auto mulhrs = [](int a, int b) { return (a * b + (1 << 14)) >> 15; };
  for (int c = -128; c < 128; ++c) {
    if (c + mulhrs(2 * c, kTwiceCrToRed) != (kCrToRed * c + kOne / 2) >> kColourBits) return false;
    if (2 * c + mulhrs(c, kCbToBlueRest) != (kCbToBlue * c + kOne / 2) >> kColourBits) return false;
  }
  return true;
}
static_assert(short_factors_are_exact());

}  // namespace tensoryard::avx2::colours
