// The weights and the loop of a warp, which every instruction set shares.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "canvas.h"
#include "walk.h"

namespace tensoryard::image::warping {

constexpr int kPositionBits = 32, kPhaseBits = 8;  // Weights are known for every 256th of a pixel.
constexpr int kTaps = 4, kMargin = 2;
constexpr int kTapBits = 14, kDroppedBits = 8;  // The sum along a row is cut to 16 bits.
constexpr int kSumBits = 2 * kTapBits - kDroppedBits;

using Weights = std::array<int16_t, kTaps>;
using WeightTable = std::array<Weights, 1 << kPhaseBits>;

// Pillow's warps have a sharper cubic than its resizes.
template <bool kIsCubic, typename Int>
constexpr std::array<Int, kTaps> weights_at(const Int& phase) {
  constexpr int kWhole = 1 << kPhaseBits, kShift = 3 * kPhaseBits - kTapBits;
  const Int rest = kWhole - phase, both = phase * rest;
  const Int first = kIsCubic ? -(both * rest >> kShift) : Int{},
            last = kIsCubic ? -(both * phase >> kShift) : Int{};
  const Int third = kIsCubic ? phase * (kWhole * kWhole + both) >> kShift : phase << (kTapBits - kPhaseBits);
  return {first, (1 << kTapBits) - first - third - last, third, last};
}

template <bool kIsCubic>
constexpr WeightTable weight_table() {
  WeightTable table{};
  for (int phase = 0; phase < std::ssize(table); ++phase)
    std::ranges::copy(weights_at<kIsCubic>(phase), table[phase].begin());
  return table;
}

inline constexpr WeightTable kLinear = weight_table<false>(), kCubic = weight_table<true>();

inline const WeightTable& table_for(const Step& step) {
  return Interpolation{step.mode} == Interpolation::kBicubic ? kCubic : kLinear;
}

// From a pixel's centre to its first tap in the source with margins, rounded to the nearest phase.
constexpr int kPhaseShift = kPositionBits - kPhaseBits;
constexpr uint64_t kToFirstTap = (1ull << (kPositionBits - 1)) + (1ull << (kPhaseShift - 1));

// Sum()(corner, stride, across, down, out) truncates, as Pillow does, and may write one spare byte to `row`.
template <typename Sum, typename Walk>
void sum_rows(const Surface wider, const Step& step, const Walk walk, const Surface out, uint8_t* const row) {
  const WeightTable& table = table_for(step);
  const Colour fill = colour_of(step);
  const uint64_t right = (wider.width - 2 * kMargin) << kPositionBits;
  const uint64_t bottom = (wider.height - 2 * kMargin) << kPositionBits;
  for (int64_t line = 0; line < out.height; ++line) {
    uint8_t* pixel = row;
    walk.along(line, out.width, [&](uint64_t x, uint64_t y) {
      if (x < right && y < bottom) {
        const uint64_t left = (x + kToFirstTap) >> kPhaseShift, top = (y + kToFirstTap) >> kPhaseShift;
        Sum()(wider.row(top >> kPhaseBits) + (left >> kPhaseBits) * kRgb, wider.stride,
              table[left % table.size()], table[top % table.size()], pixel);
      } else {
        std::memcpy(pixel, fill.data(), kRgb);
      }
      pixel += kRgb;
    });
    std::memcpy(out.row(line), row, out.width * kRgb);
  }
}

}  // namespace tensoryard::image::warping
