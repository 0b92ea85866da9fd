// AVX-512 as Ice Lake and Zen 4 have it. Older CPUs lack the byte permutes, and slow down on wide vectors.
#pragma once

#define TENSORYARD_AVX512 \
  __attribute__((         \
      target("avx2,bmi,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vbmi2,avx512vnni")))
#define TENSORYARD_AVX512_INLINE TENSORYARD_AVX512 __attribute__((always_inline)) inline

namespace tensoryard::avx512 {

// Compiles `loops`, and all that they call, for AVX-512.
template <typename Loops>
TENSORYARD_AVX512 __attribute__((flatten)) void run_inlined(const Loops& loops) {
  loops();
}

}  // namespace tensoryard::avx512
