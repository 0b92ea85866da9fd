// The JPEG kernels of AVX2.
#pragma once

#include "image/jpeg/lanes.h"

namespace tensoryard::avx2::jpeg {

using namespace image::jpeg;

Unstuffed unstuff(image::Bytes stuffed, uint8_t* out);
const LaneCodes* lane_codes(const Frame& frame, image::Scratch& scratch);
void inverse_dct(Block* blocks, std::span<const BlockRole> roles, int64_t row, int64_t begin, int64_t end,
                 Predictors predictors);

}  // namespace tensoryard::avx2::jpeg
