#include "clipping.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels.h"
#include "resize.h"

#pragma GCC diagnostic ignored "-Wpsabi"  // Vectors pass only between functions that are inlined.

namespace tensoryard::image {
namespace {

constexpr int64_t kRun = 16, kMostRuns = 128;  // Pixels side by side, and how many such runs are looked at.

// Of what clipping takes away. Resizes that fall below 35 dB measure 45 or more, and 99 of 100 photos
// under 16.
constexpr int64_t kMostMeanSquare = 16;

// The compiler's own vectors, since it finds none in loops this short.
using Run = int16_t __attribute__((vector_size(kRun * sizeof(int16_t))));
using Levels = std::array<Run, kRgb>;  // In any order.

Run run_at(const uint8_t* samples) {
  uint8_t bytes __attribute__((vector_size(kRun)));
  std::memcpy(&bytes, samples, sizeof bytes);
  return __builtin_convertvector(bytes, Run);
}

Run chroma_at(const Picture& picture, int plane, int64_t x, int64_t y) {
  const uint8_t* const samples = picture.planes[plane].at(x >> picture.half_width, y >> picture.half_height);
  if (!picture.half_width) return run_at(samples) - 128;
  uint8_t doubled[kRun];
  for (int i = 0; i < kRun / 2; ++i) doubled[2 * i] = doubled[2 * i + 1] = samples[i];
  return run_at(doubled) - 128;
}

// Roughly the RGB of a run, not clipped. Upsampling smears chroma into the neighbouring pixels, which a
// `smear` of -1 or 1 stands for.
Levels levels_at(const Picture& picture, int64_t x, int64_t y, int smear) {
  const uint8_t* const first = picture.planes[0].at(x, y);
  const Run luma = run_at(first);
  if (picture.layout == Layout::kInterleavedRgb)
    return {luma, run_at(first + kRun), run_at(first + 2 * kRun)};
  if (picture.layout == Layout::kGrey) return {luma, luma, luma};
  x += smear * picture.half_width, y += smear * picture.half_height;
  const Run cb = chroma_at(picture, 1, x, y), cr = chroma_at(picture, 2, x, y);
  constexpr int kBits = 7, kDropped = kColourBits - kBits;  // The products fit 16 bits.
  return {luma + ((kCrToRed >> kDropped) * cr >> kBits),
          luma + (((kCbToGreen >> kDropped) * cb + (kCrToGreen >> kDropped) * cr) >> kBits),
          luma + ((kCbToBlue >> kDropped) * cb >> kBits)};
}

Run at_most(const Run& run, int16_t most) { return run < most ? run : most; }

// Squares are counted in units of this, and their sums stop once they decide the matter, to fit 16 bits.
constexpr int kSquareUnit = 16;
constexpr int16_t kMostSum = kMostMeanSquare * kMostRuns * kRun * kRgb / kSquareUnit + 1;

Run clipped_squares(const Run& levels) {
  const Run beyond = levels - 255 > -levels ? levels - 255 : -levels,
            excess = at_most(beyond > 0 ? beyond : 0, 181);
  return excess * excess / kSquareUnit;
}

}  // namespace

bool clipping_matters(const Picture& picture, const Rect& region, Size overshoot) {
  const bool sharp = overshoot != Size{0, 0};
  if (!sharp && picture.layout != Layout::kYCbCr) return false;
  const int64_t columns = region.width - overshoot.width - kRun - 1,
                rows = region.height - overshoot.height - 2;
  if (columns < 1 || rows < 1) return true;
  const int64_t runs = std::min(divide_up(region.width, kRun) * rows, kMostRuns),
                row_step = (rows << 16) / runs;
  int64_t sum = 0;
  run_vectorised([&] {
    Run sums{};
    for (int64_t run = 0; run < runs; ++run) {
      // Steps by the golden ratio fall in with no pattern of lines.
      const int64_t across = uint16_t(run * 40503), down = uint16_t(run * 27146);
      const int64_t x =
          region.left + 1 + std::clamp<int64_t>((across * (columns + kRun) >> 16) - kRun / 2, 0, columns - 1);
      const int64_t y = region.top + 1 + ((run * row_step + (down * row_step >> 16)) >> 16);
      const int smear = run % 3 - 1;
      Levels levels = levels_at(picture, x, y, smear);
      if (sharp) {
        const int64_t quarters = run % 4 + 1;  // One distance alone could be the period of a pattern.
        const Levels others = levels_at(picture, x + divide_up(overshoot.width * quarters, 4),
                                        y + divide_up(overshoot.height * quarters, 4), smear);
        for (int c = 0; c < kRgb; ++c) levels[c] += (levels[c] - others[c]) >> 3;
      }
      for (const Run& channel : levels) sums += clipped_squares(channel);
      sums = at_most(sums, kMostSum);
    }
    for (int i = 0; i < kRun; ++i) sum += sums[i] * kSquareUnit;
  });
  return sum > kMostMeanSquare * runs * kRun * kRgb;
}

}  // namespace tensoryard::image
