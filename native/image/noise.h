// Standard normal noise, for erasing.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numbers>

namespace tensoryard::image {

constexpr int kNoiseBits = 12;

// Equally likely values of the standard normal distribution.
inline const std::array<float, 1 << kNoiseBits>& normal_quantiles() {
  static const auto quantiles = [] {
    std::array<float, 1 << kNoiseBits> values;
    double x = 0;
    for (size_t half = values.size() / 2, i = 0; i < half; ++i) {
      for (int round = 0; round < 8; ++round) {  // Newton's method, from the value before.
        const double density = std::exp(-x * x / 2) * std::sqrt(2 / std::numbers::pi);
        x -= (std::erf(x / std::numbers::sqrt2) - (i + 0.5) / half) / density;
      }
      values[half + i] = x, values[half - 1 - i] = -x;
    }
    return values;
  }();
  return quantiles;
}

template <typename Number>
void write_noise(Number* out, int64_t count, uint64_t& state) {
  constexpr int kPerDraw = 64 / kNoiseBits;
  const auto& quantiles = normal_quantiles();
  for (int64_t i = 0; i < count; i += kPerDraw) {
    uint64_t bits = state += 0x9E3779B97F4A7C15;  // SplitMix64.
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    bits ^= bits >> 31;
    for (int64_t k = i; k < std::min(i + kPerDraw, count); ++k, bits >>= kNoiseBits) {
      out[k] = static_cast<Number>(quantiles[bits % quantiles.size()]);
    }
  }
}

}  // namespace tensoryard::image
