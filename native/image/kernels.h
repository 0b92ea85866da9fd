// Which kernels this CPU runs, and how often each has run.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#ifdef __x86_64__
#define TENSORYARD_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#endif

namespace tensoryard::image {

enum class Kernel {
  kIndexedDecode,
  kLibjpegDecode,
  kResizeAvx2,
  kResizePortable,
  kCopy,
  kPngDecode,
  kMask,
  kSamples,
  kInstances,
  kMosaic,
  kClipFirst,
  kScoutedDecode,
};

void count_run(Kernel kernel);
std::map<std::string, int64_t> kernel_counts();

bool use_avx2();
void force_portable(bool on);  // For tests.

#ifdef TENSORYARD_AVX2
template <typename Loops>
TENSORYARD_AVX2 __attribute__((flatten)) void run_with_avx2(const Loops& loops) {
  loops();
}
#endif

// Runs plain C++ loops, compiled for the widest vectors that this CPU has.
template <typename Loops>
void run_vectorised(const Loops& loops) {
#ifdef TENSORYARD_AVX2
  if (use_avx2()) return run_with_avx2(loops);
#endif
  loops();
}

}  // namespace tensoryard::image
