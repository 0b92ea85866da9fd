// Moving RGB pixels without changing them.
#pragma once

#include "picture.h"

namespace tensoryard::image {

void fill(const Surface& surface, uint32_t colour);

// Pixel (x, y) of `out` is the one at first + x * step + y * stride. Either distance may be negative.
void copy_pixels(const uint8_t* first, int64_t step, int64_t stride, const Surface& out);

// The bytes to write for each channel and level: an array of shape (3, 256, item_size).
struct Lookup {
  const uint8_t* table = nullptr;
  int64_t item_size = 1;  // 1, 2, 4 or 8.
};

void look_up(const uint8_t* pixels, int64_t count, const Lookup& lookup, uint8_t* out);

}  // namespace tensoryard::image
