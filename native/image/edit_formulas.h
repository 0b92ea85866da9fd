// The jitter computes in float32 and truncates where torchvision does on uint8 tensors. The rest is Pillow's.
#pragma once

#include <array>
#include <cmath>

#include "edits.h"
#include "pixel_loops.h"

namespace tensoryard::image {

template <typename Int>
Int grey_of(const Int& r, const Int& g, const Int& b) {
  return truncated(0.2989f * to_float(r) + 0.587f * to_float(g) + 0.114f * to_float(b));
}

template <typename Vectors>
void blend_with_level(const Surface& canvas, float other, float factor) {
  const float added = (1 - factor) * other;
  change_levels<Vectors>(canvas, [=](auto& level) { level = truncated(factor * to_float(level) + added); });
}

template <typename Vectors>
float mean_grey(const Surface& canvas) {
  constexpr int64_t kRun = 1 << 20;  // Pixels whose sum fits 32 bits.
  const int64_t count = canvas.width * canvas.height;
  int64_t total = 0;
  for (int64_t start = 0; start < count; start += kRun) {
    const Surface run{canvas.data + start * kRgb, std::min(kRun, count - start), 1, 0};
    total += sum_over_pixels<Vectors>(run, [](auto& r, auto& g, auto& b) { r = grey_of(r, g, b); });
  }
  return static_cast<double>(total) / count;
}

template <typename Vectors>
void saturate(const Surface& canvas, float factor) {
  change_pixels<Vectors>(canvas, [=](auto& r, auto& g, auto& b) {
    const auto added = (1 - factor) * to_float(grey_of(r, g, b));
    r = truncated(factor * to_float(r) + added);
    g = truncated(factor * to_float(g) + added);
    b = truncated(factor * to_float(b) + added);
  });
}

constexpr int kHueBits = 16;

inline int sixths_of(float turns) { return std::lround((turns - std::floor(turns)) * (6 << kHueBits)); }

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

template <typename Vectors>
void turn_hue(const Surface& canvas, float turns) {
  change_pixels<Vectors>(canvas, [sixths = sixths_of(turns)]<typename Int>(Int& r, Int& g, Int& b) {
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
template <typename Vectors>
void change_hsv(const Surface& canvas, float turns, float saturation, float value) {
  change_pixels<Vectors>(canvas, [=, sixths = sixths_of(turns)]<typename Int>(Int& r, Int& g, Int& b) {
    const TurnedHue<Int> pixel(r, g, b, sixths);
    const auto high = to_float(higher(pixel.high, Int{} + 1));
    const auto new_high = lower(to_float(pixel.high) * value, to_float(Int{} + 255));
    const auto stretch =
        new_high * (saturation / (1 << kHueBits)) / higher(high, to_float(pixel.range) * saturation);
    const auto level = [&](int c) { return truncated(new_high + 0.5f - to_float(pixel.drops[c]) * stretch); };
    r = level(0), g = level(1), b = level(2);
  });
}

template <typename Vectors>
void permute(const Surface& canvas, int number) {
  constexpr std::array<int, kRgb> kOrders[] = {{0, 1, 2}, {0, 2, 1}, {1, 0, 2},
                                               {1, 2, 0}, {2, 0, 1}, {2, 1, 0}};
  change_pixels<Vectors>(canvas, [order = kOrders[number]]<typename Int>(Int& r, Int& g, Int& b) {
    const Int before[] = {r, g, b};
    r = before[order[0]], g = before[order[1]], b = before[order[2]];
  });
}

// Pillow's grey, which is rounded.
template <typename Vectors>
void make_grey(const Surface& canvas) {
  change_pixels<Vectors>(canvas, [](auto& r, auto& g, auto& b) {
    r = g = b = (19595 * r + 38470 * g + 7471 * b + 0x8000) >> 16;
  });
}

template <typename Vectors>
void edit_colours_with(const Step& step, const Surface& canvas) {
  const Edit edit{step.mode};
  const double amount = step.values[0];
  switch (edit) {
    case Edit::kBrightness:
      return blend_with_level<Vectors>(canvas, 0, amount);
    case Edit::kContrast:
      return blend_with_level<Vectors>(canvas, mean_grey<Vectors>(canvas), amount);
    case Edit::kSaturation:
      return saturate<Vectors>(canvas, amount);
    case Edit::kHue:
      return turn_hue<Vectors>(canvas, amount);
    case Edit::kHsv:
      return change_hsv<Vectors>(canvas, amount, step.values[1], step.values[2]);
    case Edit::kPermute:
      return permute<Vectors>(canvas, amount);
    case Edit::kGrey:
      return make_grey<Vectors>(canvas);
    case Edit::kInvert:
      return change_levels<Vectors>(canvas, [](auto& level) { level = 255 - level; });
    case Edit::kAutocontrast:
    case Edit::kEqualize:
      return spread_levels(edit, canvas);
    case Edit::kSolarize:
      return change_levels<Vectors>(canvas, [threshold = static_cast<int>(std::ceil(amount))](auto& level) {
        level = level < threshold ? level : 255 - level;
      });
    case Edit::kSolarizeAdd:
      return change_levels<Vectors>(canvas, [added = static_cast<int>(amount)](auto& level) {
        level = level < 128 ? level + added : level;
      });
    case Edit::kPosterize:
      return change_levels<Vectors>(canvas, [kept = 0xFF00 >> std::clamp(static_cast<int>(amount), 0, 8)](
                                                auto& level) { level &= kept; });
    default:
      return;
  }
}

}  // namespace tensoryard::image
