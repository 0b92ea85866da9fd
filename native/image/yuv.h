// A video's frame, from its 8-bit 4:2:0 planes to RGB.
#pragma once

#include <cstdint>

namespace tensoryard::image {

struct YuvFrame {
  struct Plane {
    const uint8_t* data;
    int64_t stride;
  };

  Plane y, u, v;  // The last two have a sample for each 2 x 2 pixels, rounded up.
  int64_t width, height;
  double red_weight, blue_weight;  // Of luma, which define the matrix. Each is from 0 to 0.3.
  bool is_full_range;
};

// Writes height x width x 3 bytes, each within a level of the exact value. Chroma is repeated, as FFmpeg does.
void yuv_to_rgb(const YuvFrame& frame, uint8_t* out);

}  // namespace tensoryard::image
