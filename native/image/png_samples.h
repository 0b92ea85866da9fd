// The pixels of a 16-bit PNG that is not interlaced.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// Its first `rows` rows, little-endian and without padding. The caller has checked the header, and that the
// image is of a size that may be held whole. Throws std::invalid_argument for a damaged file.
const uint8_t* read_16_bit_rows(Bytes file, int64_t width, int64_t channels, int64_t rows, Scratch& scratch);

}  // namespace tensoryard::image
