// What AVX-512 puts in its table.
#pragma once

#include "kernels/table.h"

namespace tensoryard::avx512 {

using namespace image;

void resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
            Scratch& scratch);

}  // namespace tensoryard::avx512
