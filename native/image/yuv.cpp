#include "yuv.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels.h"

namespace tensoryard::image {
namespace {

constexpr int kSumBits = YuvFactors::kSumBits, kFineBits = YuvFactors::kFineBits;

// The loops are written so that compilers vectorize them.
template <int kRepeats>
void chroma_terms(const uint8_t* __restrict u, const uint8_t* __restrict v, int64_t count, YuvFactors factors,
                  int16_t* __restrict red, int16_t* __restrict green, int16_t* __restrict blue) {
  constexpr int kShift = kFineBits - kSumBits;
  for (int64_t x = 0; x < count; ++x) {
    const int32_t cb = u[x] - 128, cr = v[x] - 128;
    for (int copy = 0; copy < kRepeats; ++copy) {
      red[kRepeats * x + copy] = (factors.bias + factors.red_v * cr) >> kShift;
      green[kRepeats * x + copy] = (factors.bias + factors.green_u * cb + factors.green_v * cr) >> kShift;
      blue[kRepeats * x + copy] = (factors.bias + factors.blue_u * cb) >> kShift;
    }
  }
}

uint8_t level_of(int16_t sum) { return std::clamp<int16_t>(sum >> kSumBits, 0, 255); }

void pixel_row(const uint8_t* __restrict y, int64_t width, uint16_t factor, const int16_t* __restrict red,
               const int16_t* __restrict green, const int16_t* __restrict blue, uint8_t* __restrict out) {
  for (int64_t x = 0; x < width; ++x) {
    const int16_t luma = (uint32_t{static_cast<uint16_t>(y[x] << 8)} * factor) >> 16;
    out[3 * x] = level_of(luma + red[x]);
    out[3 * x + 1] = level_of(luma + green[x]);
    out[3 * x + 2] = level_of(luma + blue[x]);
  }
}

template <int kRepeats>
void convert(const YuvFrame& frame, uint8_t* out) {
  const YuvFactors factors = factors_of(frame);
  const int64_t across = frame.chroma_width(), padded_width = kRepeats * across;
  std::vector<int16_t> terms(3 * padded_width);
  int16_t *red = terms.data(), *green = red + padded_width, *blue = green + padded_width;
  const int64_t rows_each = frame.is_half_high ? 2 : 1;
  for (int64_t row = 0; row < frame.height; ++row) {
    if (row % rows_each == 0) {
      chroma_terms<kRepeats>(frame.u.row(row / rows_each), frame.v.row(row / rows_each), across, factors, red,
                             green, blue);
    }
    pixel_row(frame.y.row(row), frame.width, factors.luma, red, green, blue, out + row * frame.width * 3);
  }
}

}  // namespace

YuvFactors factors_of(const YuvFrame& frame) {
  const double luma = frame.is_full_range ? 1 : 255.0 / 219, chroma = frame.is_full_range ? 1 : 255.0 / 224;
  const double red = 2 * (1 - frame.red_weight) * chroma, blue = 2 * (1 - frame.blue_weight) * chroma;
  const double green_weight = 1 - frame.red_weight - frame.blue_weight;
  const auto fixed = [](double factor) {
    return static_cast<int32_t>(std::lround(factor * (1 << kFineBits)));
  };
  return {static_cast<uint16_t>(fixed(luma)),
          fixed(0.5 + 1.0 / (1 << kSumBits) - (frame.is_full_range ? 0 : 16 * luma)),
          fixed(red),
          fixed(-blue * frame.blue_weight / green_weight),
          fixed(-red * frame.red_weight / green_weight),
          fixed(blue)};
}

void yuv_to_rgb_portable(const YuvFrame& frame, uint8_t* out) {
  if (frame.is_half_wide) return run_vectorised([&] { convert<2>(frame, out); });
  run_vectorised([&] { convert<1>(frame, out); });
}

void yuv_to_rgb(const YuvFrame& frame, uint8_t* out) { kernels().yuv_to_rgb(frame, out); }

}  // namespace tensoryard::image
