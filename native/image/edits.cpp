// The colour edits compute in float32 and truncate where torchvision does on uint8 tensors.
#include "edits.h"

#include <algorithm>
#include <cmath>

#include "canvas.h"
#include "kernels.h"

namespace tensoryard::image {
namespace {

int grey_of(const uint8_t* pixel) { return 0.2989f * pixel[0] + 0.587f * pixel[1] + 0.114f * pixel[2]; }

uint8_t blend(float level, float other, float factor) {
  return std::clamp(static_cast<int>(factor * level + (1 - factor) * other), 0, 255);
}

void blend_with_level(uint8_t* pixels, int64_t count, float other, float factor) {
  for (int64_t i = 0; i < count * kRgb; ++i) pixels[i] = blend(pixels[i], other, factor);
}

float mean_grey(const uint8_t* pixels, int64_t count) {
  int64_t sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += grey_of(pixels + i * kRgb);
  return static_cast<double>(sum) / count;
}

void saturate(uint8_t* pixels, int64_t count, float factor) {
  for (int64_t i = 0; i < count; ++i) {
    uint8_t* pixel = pixels + i * kRgb;
    const float grey = grey_of(pixel);
    for (int c = 0; c < kRgb; ++c) pixel[c] = blend(pixel[c], grey, factor);
  }
}

// Turning the hue keeps a pixel's highest and lowest level. Hue is measured here in sixths of a turn times
// their difference, in fixed point, which needs no division.
void turn_hue(uint8_t* pixels, int64_t count, float turns) {
  constexpr int kBits = 16;
  const int sixths = std::lround((turns - std::floor(turns)) * (6 << kBits));
  for (int64_t i = 0; i < count; ++i) {
    uint8_t* pixel = pixels + i * kRgb;
    const int r = pixel[0], g = pixel[1], b = pixel[2];
    const int high = std::max(r, std::max(g, b)), range = high - std::min(r, std::min(g, b));
    const int before = high == r ? g - b : high == g ? 2 * range + b - r : 4 * range + r - g;
    const int sixth = range << kBits, turned = (before << kBits) + sixths * range;
    const int hue = turned - (turned >= 6 * sixth ? 6 * sixth : 0);
    for (int c = 0; c < kRgb; ++c) {
      // A channel is highest within a sixth of its own hue, and falls to the lowest over the next sixth.
      const int away = std::abs(hue - 2 * c * sixth);
      const int distance = std::min(away, std::abs(away - 6 * sixth));
      const int level = (high << kBits) - std::min(std::max(distance - sixth, 0), sixth);
      // torchvision returns from 0..1 to bytes by multiplying with 255.999.
      pixel[c] = static_cast<int>(level * (255.999f / 255 / (1 << kBits)));
    }
  }
}

}  // namespace

void apply(const Step& step, const Surface& canvas) {
  if (step.kind == StepKind::kErase) return fill(canvas.part(step.rect), colour_of(step));
  if (step.kind != StepKind::kEdit) return;
  uint8_t* const pixels = canvas.data;
  const int64_t count = canvas.width * canvas.height;
  const float amount = step.values[0];
  switch (Edit{step.mode}) {
    case Edit::kNone:
      return;
    case Edit::kBrightness:
      return run_vectorised([=] { blend_with_level(pixels, count, 0, amount); });
    case Edit::kContrast:
      return run_vectorised([=] { blend_with_level(pixels, count, mean_grey(pixels, count), amount); });
    case Edit::kSaturation:
      return run_vectorised([=] { saturate(pixels, count, amount); });
    case Edit::kHue:
      return run_vectorised([=] { turn_hue(pixels, count, amount); });
  }
}

}  // namespace tensoryard::image
