// Resizing a picture and turning it into RGB. Each plane is filtered down its columns, rounded to bytes,
// filtered along its rows and rounded again. Colours are converted last, when there are fewest pixels.
#pragma once

#include "filter.h"
#include "picture.h"

namespace tensoryard::image {

struct Filters {
  Filter horizontal, vertical;
};

// JFIF's YCbCr to RGB with libjpeg's constants, so that unscaled pixels equal libjpeg's.
constexpr int kColourBits = 16;
constexpr int kCrToRed = 91881, kCbToGreen = -22554, kCrToGreen = -46802, kCbToBlue = 116130;

// `full` is for the first plane and `chroma` for the others. Both have as many outputs as `out` has pixels.
void resize_portable(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
                     Scratch& scratch);

// The same without any filter, for `region` of a grey or YCbCr picture whose planes are of one size.
void convert_by_resizing(const Picture& picture, const Rect& region, const Surface& out, Scratch& scratch);

}  // namespace tensoryard::image
