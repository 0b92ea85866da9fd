// PNG files, through libpng. These functions throw std::invalid_argument for a file that it does not take.
#pragma once

#include "picture.h"

namespace tensoryard::image {

bool is_png(Bytes file);
Size png_size(Bytes file);  // 0 x 0 if it does not start with a header.

// At least the first `rows` rows, as Pillow turns them into RGB, with no colour correction.
Picture decode_png(const Source& source, int64_t rows, Scratch& scratch);

// Rows of pixels without padding, whose channels lie side by side.
struct Numbers {
  const uint8_t* data;
  NumberType type;
};

// One channel: a grey or palette file's samples, of 8 or 16 bits. An RGBA file holds int32.
Numbers decode_png_classes(Bytes file, Size size, int64_t rows, Scratch& scratch);

// The file's own channels, which must be so many and of that type. A palette gives RGB, or RGBA.
Numbers decode_png_samples(Bytes file, Size size, int64_t rows, int64_t channels, NumberType type,
                           Scratch& scratch);

}  // namespace tensoryard::image
