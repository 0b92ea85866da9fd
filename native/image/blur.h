// Filters that mix each pixel with its neighbours. `out` has the size of `source`, and is other memory.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// torchvision's: a Gaussian that is cut off at `kernel`, with reflected edges.
void blur(const Surface& source, double sigma_x, double sigma_y, Size kernel, const Surface& out,
          Scratch& scratch);

// Pillow's ImageFilter.GaussianBlur: three box blurs, with repeated edges.
void box_blur(const Surface& source, float sigma, const Surface& out, Scratch& scratch);

// Moves each pixel away from a smoothed image by `factor`. The outermost pixels stay.
void sharpen(const Surface& source, float factor, const Surface& out);

}  // namespace tensoryard::image
