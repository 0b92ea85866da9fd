// A video's frame, from its three planes of 8 bits to RGB.
#pragma once

#include <cstdint>

namespace tensoryard::image {

struct YuvFrame {
  struct Plane {
    const uint8_t* data;
    int64_t stride;

    const uint8_t* row(int64_t number) const { return data + number * stride; }
  };

  Plane y, u, v;
  int64_t width, height;
  bool is_half_wide, is_half_high;  // Of the chroma planes, rounded up.
  double red_weight, blue_weight;   // Of luma, which define the matrix. Each is from 0 to 0.3.
  bool is_full_range;

  int64_t chroma_width() const { return is_half_wide ? (width + 1) / 2 : width; }
  int64_t chroma_height() const { return is_half_high ? (height + 1) / 2 : height; }
};

// The conversion in fixed point.
struct YuvFactors {
  static constexpr int kSumBits = 5;    // Sums are in 32nds of a level, which fit 16 bits.
  static constexpr int kFineBits = 13;  // Of the factors.

  uint16_t luma;
  int32_t bias, red_v, green_u, green_v, blue_u;
};

YuvFactors factors_of(const YuvFrame& frame);

// Writes height x width x 3 bytes, each within a level of the exact value. Chroma is repeated.
void yuv_to_rgb(const YuvFrame& frame, uint8_t* out);
void yuv_to_rgb_portable(const YuvFrame& frame, uint8_t* out);

}  // namespace tensoryard::image
