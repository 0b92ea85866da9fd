// Only functions with this mark use AVX2. A flag for a whole file would also apply to the inline functions of
// its headers, and the linker might keep those copies for every caller.
#pragma once

#define TENSORYARD_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define TENSORYARD_AVX2_INLINE TENSORYARD_AVX2 __attribute__((always_inline)) inline

namespace tensoryard::avx2 {

// Compiles `loops`, and all that they call, for AVX2.
template <typename Loops>
TENSORYARD_AVX2 __attribute__((flatten)) void run_inlined(const Loops& loops) {
  loops();
}

}  // namespace tensoryard::avx2
