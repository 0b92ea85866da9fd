// PNG files, through libpng. Both functions throw std::invalid_argument for a file that it does not take.
#pragma once

#include "picture.h"

namespace tensoryard::image {

bool is_png(Bytes file);

// At least the first `rows` rows, as Pillow turns them into RGB: without alpha, and with no colour
// correction.
Picture decode_png(Bytes file, Size size, int64_t rows, Scratch& scratch);

// A grey or palette file's samples, of 1 or 2 bytes. An RGBA file holds signed numbers of 4 bytes.
struct Numbers {
  const uint8_t* data;
  int64_t item_size;
};
Numbers decode_png_numbers(Bytes file, Size size, int64_t rows, Scratch& scratch);

}  // namespace tensoryard::image
