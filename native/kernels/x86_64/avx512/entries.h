// What AVX-512 puts in its table.
#pragma once

#include "kernels/table.h"

namespace tensoryard::avx512 {

using namespace image;

void resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
            Scratch& scratch);
void warp_rows(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch);
void edit_colours(const Step& step, const Surface& canvas);
void normalise(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out);

}  // namespace tensoryard::avx512
