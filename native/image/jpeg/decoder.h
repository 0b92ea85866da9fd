// Decoding only the part of a JPEG that a crop needs, by way of its seek index.
#pragma once

#include "../picture.h"
#include "../scratch.h"

namespace tensoryard::image::jpeg {

// At least `region`, which must lie inside `size`, by the fastest way that the file and the CPU allow. The
// index may be empty.
Picture decode(Bytes file, Bytes index, Size size, const Rect& region, Scratch& scratch);

// Whether the running instruction set can decode with an index. If not, libjpeg decodes every file.
bool has_lanes();

// The planes of every MCU that `region` needs. Only if has_lanes().
// A wrong index gives wrong pixels or std::invalid_argument, and nothing worse.
Picture decode_with_index(Bytes file, Bytes index, Size size, const Rect& region, Scratch& scratch);

}  // namespace tensoryard::image::jpeg
