// Decoding only the part of a JPEG that a crop needs, by way of its seek index.
#pragma once

#include "../picture.h"
#include "../scratch.h"

namespace tensoryard::image::jpeg {

// The planes of every MCU that `region` needs, which must lie inside `size`. Needs AVX2.
// A wrong index gives wrong pixels or std::invalid_argument, and nothing worse.
Picture decode_with_index(Bytes file, Bytes index, Size size, const Rect& region, Scratch& scratch);

}  // namespace tensoryard::image::jpeg
