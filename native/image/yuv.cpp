#include "yuv.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/vectorised.h"

namespace tensoryard::image {
namespace {

constexpr int kSumBits = YuvFactors::kSumBits, kFineBits = YuvFactors::kFineBits;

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

// One row of a plane, which gives its samples in 256ths of a level.
template <typename Sample>
struct Row {
  const uint8_t* data;
  int bits;

  uint16_t operator[](int64_t x) const {
    if constexpr (sizeof(Sample) == 1) return data[x] << 8;
    uint16_t sample;
    std::memcpy(&sample, data + 2 * x, 2);
    return sample * static_cast<uint16_t>(1 << (16 - bits));
  }
};

// The loops are written so that compilers vectorize them.
template <int kRepeats, typename Sample>
void chroma_terms(Row<Sample> u, Row<Sample> v, int64_t count, YuvFactors factors, int16_t* __restrict red,
                  int16_t* __restrict green, int16_t* __restrict blue) {
  constexpr int kShift = kFineBits + 8 - kSumBits;
  const int32_t bias = factors.bias * 256;
  for (int64_t x = 0; x < count; ++x) {
    const int32_t cb = u[x] - 32768, cr = v[x] - 32768;
    for (int copy = 0; copy < kRepeats; ++copy) {
      red[kRepeats * x + copy] = (bias + factors.red_v * cr) >> kShift;
      green[kRepeats * x + copy] = (bias + factors.green_u * cb + factors.green_v * cr) >> kShift;
      blue[kRepeats * x + copy] = (bias + factors.blue_u * cb) >> kShift;
    }
  }
}

uint8_t level_of(int16_t sum) { return std::clamp<int16_t>(sum >> kSumBits, 0, 255); }

template <typename Sample>
void pixel_row(Row<Sample> y, int64_t width, uint16_t factor, const int16_t* __restrict red,
               const int16_t* __restrict green, const int16_t* __restrict blue, uint8_t* __restrict out) {
  for (int64_t x = 0; x < width; ++x) {
    const int16_t luma = (uint32_t{y[x]} * factor) >> 16;
    out[3 * x] = level_of(luma + red[x]);
    out[3 * x + 1] = level_of(luma + green[x]);
    out[3 * x + 2] = level_of(luma + blue[x]);
  }
}

template <typename Sample, int kRepeats>
void convert(const YuvFrame& frame, uint8_t* out) {
  const YuvFactors factors = factors_of(frame);
  const int64_t across = frame.chroma_width(), padded_width = kRepeats * across;
  std::vector<int16_t> terms(3 * padded_width);
  int16_t *red = terms.data(), *green = red + padded_width, *blue = green + padded_width;
  const auto row_of = [&](YuvFrame::Plane plane, int64_t row) {
    return Row<Sample>{plane.data + row * plane.stride, frame.bits};
  };
  const int64_t rows_each = frame.is_half_high ? 2 : 1;
  for (int64_t row = 0; row < frame.height; ++row) {
    if (row % rows_each == 0) {
      chroma_terms<kRepeats>(row_of(frame.u, row / rows_each), row_of(frame.v, row / rows_each), across,
                             factors, red, green, blue);
    }
    pixel_row(row_of(frame.y, row), frame.width, factors.luma, red, green, blue, out + row * frame.width * 3);
  }
}

template <typename Sample>
void convert(const YuvFrame& frame, uint8_t* out) {
  if (frame.is_half_wide) return run_vectorised([&] { convert<Sample, 2>(frame, out); });
  run_vectorised([&] { convert<Sample, 1>(frame, out); });
}

void convert_by_rows(const YuvFrame& frame, uint8_t* out) {
  const YuvFactors factors = factors_of(frame);
  const auto yuv_row = kernels().yuv_row;
  for (int64_t row = 0; row < frame.height; ++row) {
    const int64_t chroma_row = frame.is_half_high ? row / 2 : row;
    yuv_row(frame.y.data + row * frame.y.stride, frame.u.data + chroma_row * frame.u.stride,
            frame.v.data + chroma_row * frame.v.stride, frame.width, factors, out + row * frame.width * 3);
  }
}

}  // namespace

void yuv_to_rgb(const YuvFrame& frame, uint8_t* out) {
  const bool is_usual =
      frame.bits == 8 && frame.is_half_wide && frame.width % 2 == 0 && frame.width >= kYuvGroup;
  if (is_usual && kernels().yuv_row) return convert_by_rows(frame, out);
  frame.bits > 8 ? convert<uint16_t>(frame, out) : convert<uint8_t>(frame, out);
}

}  // namespace tensoryard::image
