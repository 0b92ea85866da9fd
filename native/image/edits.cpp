// The jitter computes in float32 and truncates where torchvision does on uint8 tensors. The rest is Pillow's.
#include "edits.h"

#include <array>
#include <cmath>
#include <numeric>

#include "pixel_loops.h"

namespace tensoryard::image {
namespace {

template <typename Int>
Int grey_of(const Int& r, const Int& g, const Int& b) {
  return truncated(0.2989f * to_float(r) + 0.587f * to_float(g) + 0.114f * to_float(b));
}

void blend_with_level(const Surface& canvas, float other, float factor) {
  const float added = (1 - factor) * other;
  change_levels(canvas, [=](auto& level) { level = truncated(factor * to_float(level) + added); });
}

float mean_grey(const Surface& canvas) {
  constexpr int64_t kRun = 1 << 20;  // Pixels whose sum fits 32 bits.
  const int64_t count = canvas.width * canvas.height;
  int64_t total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    const Surface run{canvas.data + start * kRgb, std::min(kRun, count - start), 1, 0};
    total += sum_over_pixels(run, [](auto& r, auto& g, auto& b) { r = grey_of(r, g, b); });
  }
  return static_cast<double>(total) / count;
}

void saturate(const Surface& canvas, float factor) {
  change_pixels(canvas, [=](auto& r, auto& g, auto& b) {
    const auto added = (1 - factor) * to_float(grey_of(r, g, b));
    r = truncated(factor * to_float(r) + added);
    g = truncated(factor * to_float(g) + added);
    b = truncated(factor * to_float(b) + added);
  });
}

constexpr int kHueBits = 16;

int sixths_of(float turns) { return std::lround((turns - std::floor(turns)) * (6 << kHueBits)); }

// Turning the hue keeps a pixel's highest and lowest level. Hue is measured here in sixths of a turn times
// their difference, in fixed point, which needs no division.
template <typename Int>
struct TurnedHue {
  TurnedHue(const Int& r, const Int& g, const Int& b, int sixths)
      : high(higher(r, higher(g, b))), range(high - lower(r, lower(g, b))) {
    const Int before = high == r ? g - b : high == g ? 2 * range + b - r : 4 * range + r - g;
    const Int sixth = range << kHueBits, third = sixth + sixth, half = third + sixth;
    const Int turned = (before << kHueBits) + sixths * range;
    const Int hue = turned - (turned >= half + half ? half + half : 0);
    // A channel is lowest within a sixth of the hue opposite its own, and rises to the highest over the next.
    const auto drop = [&](const Int& from_own_hue) {
      return lower(higher(third - magnitude(magnitude(from_own_hue) - half), Int{}), sixth);
    };
    drops[0] = drop(hue), drops[1] = drop(hue - third), drops[2] = drop(hue - third - third);
  }

  Int high, range;
  Int drops[kRgb];  // How far each channel lies below `high`, in fixed point.
};

void turn_hue(const Surface& canvas, float turns) {
  change_pixels(canvas, [sixths = sixths_of(turns)]<typename Int>(Int& r, Int& g, Int& b) {
    const TurnedHue<Int> pixel(r, g, b, sixths);
    // torchvision returns from 0..1 to bytes by multiplying with 255.999.
    const auto level = [&](int c) {
      return truncated(to_float((pixel.high << kHueBits) - pixel.drops[c]) *
                       (255.999f / 255 / (1 << kHueBits)));
    };
    r = level(0), g = level(1), b = level(2);
  });
}

// A pixel's value is its highest level, and its saturation is its range over that. Both stop at their most.
void change_hsv(const Surface& canvas, float turns, float saturation, float value) {
  change_pixels(canvas, [=, sixths = sixths_of(turns)]<typename Int>(Int& r, Int& g, Int& b) {
    const TurnedHue<Int> pixel(r, g, b, sixths);
    const auto high = to_float(higher(pixel.high, Int{} + 1));
    const auto new_high = lower(to_float(pixel.high) * value, to_float(Int{} + 255));
    const auto stretch =
        new_high * (saturation / (1 << kHueBits)) / higher(high, to_float(pixel.range) * saturation);
    const auto level = [&](int c) { return truncated(new_high + 0.5f - to_float(pixel.drops[c]) * stretch); };
    r = level(0), g = level(1), b = level(2);
  });
}

void permute(const Surface& canvas, int number) {
  constexpr std::array<int, kRgb> kOrders[] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                               {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
  change_pixels(canvas, [order = kOrders[number]]<typename Int>(Int& r, Int& g, Int& b) {
    const Int before[] = {r, g, b};
    r = before[order[0]], g = before[order[1]], b = before[order[2]];
  });
}

// Pillow's grey, which is rounded.
void make_grey(const Surface& canvas) {
  change_pixels(canvas, [](auto& r, auto& g, auto& b) {
    r = g = b = (19595 * r + 38470 * g + 7471 * b + 0x8000) >> 16;
  });
}

using Histogram = std::array<int32_t, 256>;
using Levels = std::array<uint8_t, 256>;

Levels unchanged_levels() {
  Levels levels;
  std::iota(levels.begin(), levels.end(), 0);
  return levels;
}

// Neighbours are often equal, so they are counted apart and need not wait for each other.
std::array<Histogram, kRgb> histograms_of(const uint8_t* pixels, int64_t count) {
  constexpr int kCounters = 4 * kRgb;
  Histogram counters[kCounters] = {};
  int64_t i = 0;
  for (; i + kCounters <= count * kRgb; i += kCounters) {
    for (int k = 0; k < kCounters; ++k) ++counters[k][pixels[i + k]];
  }
  for (; i < count * kRgb; ++i) ++counters[i % kRgb][pixels[i]];
  std::array<Histogram, kRgb> histograms{};
  for (int k = 0; k < kCounters; ++k) {
    for (int level = 0; level < 256; ++level) histograms[k % kRgb][level] += counters[k][level];
  }
  return histograms;
}

// The tables of Pillow's ImageOps.autocontrast and ImageOps.equalize.
Levels spread_levels(Edit edit, const Histogram& histogram, int64_t count) {
  int low = 0, high = 255;
  while (histogram[low] == 0) ++low;
  while (histogram[high] == 0) --high;
  Levels levels = unchanged_levels();
  if (edit == Edit::kAutocontrast && low < high) {
    const double scale = 255.0 / (high - low);
    for (int i = 0; i < 256; ++i) levels[i] = std::clamp(static_cast<int>(i * scale - low * scale), 0, 255);
  }
  if (const int64_t step = (count - histogram[high]) / 255; edit == Edit::kEqualize && step > 0) {
    for (int64_t i = 0, below = step / 2; i < 256; below += histogram[i++])
      levels[i] = std::min<int64_t>(below / step, 255);
  }
  return levels;
}

void spread(Edit edit, const Surface& canvas) {
  uint8_t* const pixels = canvas.data;
  const int64_t count = canvas.width * canvas.height;
  const auto histograms = histograms_of(pixels, count);
  Levels levels[kRgb];
  for (int c = 0; c < kRgb; ++c) levels[c] = spread_levels(edit, histograms[c], count);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count * kRgb; i += kRgb) {
    for (int c = 0; c < kRgb; ++c) pixels[i + c] = levels[c][pixels[i + c]];
  }
}

}  // namespace

void edit_colours(const Step& step, const Surface& canvas) {
  const Edit edit{step.mode};
  const double amount = step.values[0];
  switch (edit) {
    case Edit::kBrightness:
      return blend_with_level(canvas, 0, amount);
    case Edit::kContrast:
      return blend_with_level(canvas, mean_grey(canvas), amount);
    case Edit::kSaturation:
      return saturate(canvas, amount);
    case Edit::kHue:
      return turn_hue(canvas, amount);
    case Edit::kHsv:
      return change_hsv(canvas, amount, step.values[1], step.values[2]);
    case Edit::kPermute:
      return permute(canvas, amount);
    case Edit::kGrey:
      return make_grey(canvas);
    case Edit::kInvert:
      return change_levels(canvas, [](auto& level) { level = 255 - level; });
    case Edit::kAutocontrast:
    case Edit::kEqualize:
      return spread(edit, canvas);
    case Edit::kSolarize:
      return change_levels(canvas, [threshold = static_cast<int>(std::ceil(amount))](auto& level) {
        level = level < threshold ? level : 255 - level;
      });
    case Edit::kSolarizeAdd:
      return change_levels(canvas, [added = static_cast<int>(amount)](auto& level) {
        level = level < 128 ? level + added : level;
      });
    case Edit::kPosterize:
      return change_levels(canvas, [kept = 0xFF00 >> std::clamp(static_cast<int>(amount), 0, 8)](
                                       auto& level) { level &= kept; });
    default:
      return;
  }
}

}  // namespace tensoryard::image
