// Moving RGB pixels without changing them.
#pragma once

#include <array>

#include "picture.h"

namespace tensoryard::image {

using Colour = std::array<uint8_t, kRgb>;

Colour colour_of(const Step& step);  // Its `fill`, clamped to levels.

void fill(const Surface& surface, Colour colour);

// Pixel (x, y) of `out` is the one at first + x * step + y * stride. Either distance may be negative.
void copy_pixels(const uint8_t* first, int64_t step, int64_t stride, const Surface& out);

// The same for a step of one pixel to the left.
void mirror_portable(const uint8_t* first, int64_t stride, const Surface& out);

}  // namespace tensoryard::image
