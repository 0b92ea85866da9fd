#include "clipping.h"

#include <algorithm>
#include <array>

#include "kernels.h"
#include "resize.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kRun = 16, kMostRuns = 256;  // Pixels side by side, and how many such runs are looked at.

// Of what clipping takes away. Resizes that fall below 35 dB measure 45 or more, and 99 of 100 photos
// under 16.
constexpr int64_t kMostMeanSquare = 16;

using Levels = std::array<int16_t, kRun * kRgb>;  // In any order.

std::array<int16_t, kRun> chroma_at(const Picture& picture, int plane, int64_t x, int64_t y) {
  const uint8_t* const samples = picture.planes[plane].at(x >> picture.half_width, y >> picture.half_height);
  std::array<int16_t, kRun> chroma;
  if (picture.half_width) {
    for (int i = 0; i < kRun / 2; ++i) chroma[2 * i] = chroma[2 * i + 1] = samples[i] - 128;
  } else {
    for (int i = 0; i < kRun; ++i) chroma[i] = samples[i] - 128;
  }
  return chroma;
}

// Roughly the RGB of a run, not clipped. Upsampling smears chroma into the neighbouring pixels, which a
// `smear` of -1 or 1 stands for.
Levels levels_at(const Picture& picture, int64_t x, int64_t y, int smear) {
  const uint8_t* const first = picture.planes[0].at(x, y);
  Levels levels;
  if (picture.layout == Layout::kInterleavedRgb) {
    std::copy_n(first, levels.size(), levels.begin());
  } else if (picture.layout == Layout::kGrey) {
    for (int c = 0; c < kRgb; ++c) std::copy_n(first, kRun, levels.begin() + c * kRun);
  } else {
    x += smear * picture.half_width, y += smear * picture.half_height;
    const auto cb = chroma_at(picture, 1, x, y), cr = chroma_at(picture, 2, x, y);
    constexpr int kBits = 7;  // The products fit 16 bits.
    const auto times = [](int factor, int16_t chroma) -> int16_t {
      return (factor >> (kColourBits - kBits)) * chroma;
    };
    for (int i = 0; i < kRun; ++i) {
      levels[i] = first[i] + (times(kCrToRed, cr[i]) >> kBits);
      levels[kRun + i] = first[i] + (int16_t(times(kCbToGreen, cb[i]) + times(kCrToGreen, cr[i])) >> kBits);
      levels[2 * kRun + i] = first[i] + (times(kCbToBlue, cb[i]) >> kBits);
    }
  }
  return levels;
}

int32_t clipped_squares(const Levels& levels) {
  int32_t sum = 0;
  for (const int16_t level : levels) {
    const int16_t excess = level - std::min<int16_t>(std::max<int16_t>(level, 0), 255);
    sum += excess * excess;
  }
  return sum;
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
        for (size_t i = 0; i < levels.size(); ++i) levels[i] += int16_t(levels[i] - others[i]) >> 3;
      }
      sum += clipped_squares(levels);
    }
  });
  return sum > kMostMeanSquare * runs * kRun * kRgb;
}

}  // namespace tensoryard::image
