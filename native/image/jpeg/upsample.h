// libjpeg's "fancy" chroma upsampling, for crops that are not resized and so must equal its pixels.
#pragma once

#include "../picture.h"
#include "../scratch.h"

namespace tensoryard::image::jpeg {

// `picture`, which is of half width, with full-size chroma for `region` of an image of `size`.
Picture upsample_chroma(const Picture& picture, Size size, const Rect& region, Scratch& scratch);

}  // namespace tensoryard::image::jpeg
