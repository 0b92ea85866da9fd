// Whether it matters when levels are clipped to 0..255.
//
// Pillow clips as it converts to RGB, and again between the two passes of a resize. The fast resize converts
// last and may filter the other axis first. On photos that is all the same. In text and charts of pure
// colours it is not, so those are told apart by two thousand of their pixels.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// `overshoot` is how far apart, in source pixels, the lobes of a sharp filter lie; 0 x 0 for a bilinear one.
bool clipping_matters(const Picture& picture, const Rect& region, Size overshoot);

}  // namespace tensoryard::image
