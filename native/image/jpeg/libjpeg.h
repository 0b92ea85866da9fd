// The decoder for every JPEG that has no seek index, and the judge of which files are sound.
#pragma once

#include "../picture.h"
#include "../scratch.h"

namespace tensoryard::image::jpeg {

// Reads the whole file. False for a kind that only Pillow decodes; std::invalid_argument if it is damaged.
bool check_with_libjpeg(Bytes file);

// The same for the segments before the first scan only.
void check_header_with_libjpeg(Bytes file);

// RGB for at least `region`. Rows above it are only Huffman-decoded, and rows below it are not read.
Picture decode_with_libjpeg(Bytes file, Size size, const Rect& region, Scratch& scratch);

// Throws unless the size in the file is the one that the job was planned for.
void require_size(Size found, Size expected);

}  // namespace tensoryard::image::jpeg
