#include "yuv.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/vectorised.h"

namespace tensoryard::image {
namespace {

constexpr int kBits = 5;       // Sums are in 32nds of a level, which fit 16 bits.
constexpr int kFineBits = 13;  // Of the factors.

struct Factors {
  uint16_t luma;
  int32_t bias, red_v, green_u, green_v, blue_u;
};

Factors factors_of(const YuvFrame& frame) {
  const double luma = frame.is_full_range ? 1 : 255.0 / 219, chroma = frame.is_full_range ? 1 : 255.0 / 224;
  const double red = 2 * (1 - frame.red_weight) * chroma, blue = 2 * (1 - frame.blue_weight) * chroma;
  const double green_weight = 1 - frame.red_weight - frame.blue_weight;
  const auto fixed = [](double factor) {
    return static_cast<int32_t>(std::lround(factor * (1 << kFineBits)));
  };
  return {static_cast<uint16_t>(fixed(luma)),
          fixed(0.5 + 1.0 / (1 << kBits) - (frame.is_full_range ? 0 : 16 * luma)),
          fixed(red),
          fixed(-blue * frame.blue_weight / green_weight),
          fixed(-red * frame.red_weight / green_weight),
          fixed(blue)};
}

// The loops are written so that compilers vectorize them.
void chroma_row(const uint8_t* __restrict u, const uint8_t* __restrict v, int64_t pairs, Factors factors,
                int16_t* __restrict red, int16_t* __restrict green, int16_t* __restrict blue) {
  constexpr int kShift = kFineBits - kBits;
  for (int64_t x = 0; x < pairs; ++x) {
    const int32_t cb = u[x] - 128, cr = v[x] - 128;
    red[2 * x] = red[2 * x + 1] = (factors.bias + factors.red_v * cr) >> kShift;
    green[2 * x] = green[2 * x + 1] = (factors.bias + factors.green_u * cb + factors.green_v * cr) >> kShift;
    blue[2 * x] = blue[2 * x + 1] = (factors.bias + factors.blue_u * cb) >> kShift;
  }
}

uint8_t level_of(int16_t sum) { return std::clamp<int16_t>(sum >> kBits, 0, 255); }

void pixel_row(const uint8_t* __restrict y, int64_t width, uint16_t factor, const int16_t* __restrict red,
               const int16_t* __restrict green, const int16_t* __restrict blue, uint8_t* __restrict out) {
  for (int64_t x = 0; x < width; ++x) {
    const int16_t luma = (uint32_t{static_cast<uint16_t>(y[x] << 8)} * factor) >> 16;
    out[3 * x] = level_of(luma + red[x]);
    out[3 * x + 1] = level_of(luma + green[x]);
    out[3 * x + 2] = level_of(luma + blue[x]);
  }
}

void convert(const YuvFrame& frame, uint8_t* out) {
  const Factors factors = factors_of(frame);
  const int64_t pairs = (frame.width + 1) / 2;
  std::vector<int16_t> terms(6 * pairs);
  int16_t *red = terms.data(), *green = red + 2 * pairs, *blue = green + 2 * pairs;
  for (int64_t row = 0; row < frame.height; ++row) {
    if (row % 2 == 0) {
      chroma_row(frame.u.data + row / 2 * frame.u.stride, frame.v.data + row / 2 * frame.v.stride, pairs,
                 factors, red, green, blue);
    }
    pixel_row(frame.y.data + row * frame.y.stride, frame.width, factors.luma, red, green, blue,
              out + row * frame.width * 3);
  }
}

}  // namespace

void yuv_to_rgb(const YuvFrame& frame, uint8_t* out) {
  run_vectorised([&] { convert(frame, out); });
}

}  // namespace tensoryard::image
