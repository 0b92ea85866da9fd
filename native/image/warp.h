// Affine and perspective warps of RGB images, as Pillow's Image.transform makes them.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// Bilinear or bicubic. A pixel whose centre falls outside the source gets the fill colour. The source must
// have kPlaneSlack.
void warp(const Surface& source, const Step& step, const Surface& out, Scratch& scratch);

// The same from `wider`, which is the source with its edges repeated twice on each side.
void warp_rows_portable(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch);

}  // namespace tensoryard::image
