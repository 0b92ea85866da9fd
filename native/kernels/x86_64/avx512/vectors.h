// Short names for the AVX-512 kernels.
#pragma once

// GCC 12 warns of the values that its own intrinsics leave undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wpragmas"
#pragma GCC diagnostic ignored "-Wunknown-warning-option"
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#include "target.h"

namespace tensoryard::avx512 {

using Vec = __m512i;  // Four quarters of 16 bytes. Shuffles, packs and unpacks work within each quarter.

TENSORYARD_AVX512_INLINE Vec load(const void* from) { return _mm512_loadu_si512(from); }
TENSORYARD_AVX512_INLINE void store(void* to, Vec value) { _mm512_storeu_si512(to, value); }

}  // namespace tensoryard::avx512
