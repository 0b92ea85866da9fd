// MixUp and CutMix, on two images of a finished batch, in place.
#pragma once

#include "job.h"

namespace tensoryard::image {

// An image is `planes` planes of pixels, and a pixel is `pixel_bytes` of numbers.
struct BatchLayout {
  int64_t planes;
  Size size;
  int64_t pixel_bytes;
  NumberType type;

  int64_t image_bytes() const { return planes * size.height * size.width * pixel_bytes; }
};

// Each image keeps `weight` of itself and takes the rest from the other. Then they swap the pixels in `box`.
void mix_pair(uint8_t* first, uint8_t* second, const BatchLayout& layout, double weight, const Rect& box);

}  // namespace tensoryard::image
