// The pixels of a PNG of 8 or 16 bits that is not interlaced.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// Its first `rows` rows, little-endian and without padding. The caller has checked the header, and that the
// image is of a size that may be held whole. Null if libpng must read it: for a few rows of many, and for a
// stream with a fault, which libpng either forgives or names.
const uint8_t* read_plain_rows(Bytes file, Size size, int64_t channels, int64_t sample_bytes, int64_t rows,
                               Scratch& scratch);

}  // namespace tensoryard::image
