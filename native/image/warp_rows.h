// The weights and the loop of a warp, which every instruction set shares.
#pragma once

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
constexpr WeightTable weight_table(bool cubic) {
  WeightTable table{};
  for (size_t phase = 0; phase < table.size(); ++phase) {
    const double t = static_cast<double>(phase) / table.size();
    const auto fixed = [](double weight) -> int16_t { return weight * (1 << kTapBits); };
    Weights& weights = table[phase];
    weights = {0, 0, fixed(t), 0};
    if (cubic)
      weights = {fixed(-t * (1 - t) * (1 - t)), 0, fixed(t * (1 + t - t * t)), fixed(t * t * (t - 1))};
    weights[1] = (1 << kTapBits) - weights[0] - weights[2] - weights[3];
  }
  return table;
}

inline constexpr WeightTable kLinear = weight_table(false), kCubic = weight_table(true);

// Sum()(corner, stride, across, down, out) truncates, as Pillow does, and may write one spare byte to `row`.
template <typename Sum, typename Walk>
void sum_rows(const Surface wider, const Step& step, const Walk walk, const Surface out, uint8_t* const row) {
  const WeightTable& table = Interpolation{step.mode} == Interpolation::kBicubic ? kCubic : kLinear;
  const Colour fill = colour_of(step);
  const uint64_t right = (wider.width - 2 * kMargin) << kPositionBits;
  const uint64_t bottom = (wider.height - 2 * kMargin) << kPositionBits;
  // From a pixel's centre to its first tap in `wider`, rounded to the nearest phase.
  constexpr int kPhaseShift = kPositionBits - kPhaseBits;
  constexpr uint64_t kToFirstTap = (1ull << (kPositionBits - 1)) + (1ull << (kPhaseShift - 1));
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
