#include "image/output.h"

#include <algorithm>

#include "entries.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

// A batch is far larger than the cache, so these stores go around it, and nothing is read for them first.
TENSORYARD_AVX2 void stream_normalised(const uint8_t* levels, int64_t count, const RowStatistics& statistics,
                                       float* out) {
  constexpr int64_t kLanes = sizeof(Vec) / sizeof(float);
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(out) % sizeof(Vec) / sizeof(float), count);
  normalise_range(levels, 0, done, statistics, out);
  __m256 means[kRgb], deviations[kRgb];
  for (int k = 0; k < kRgb; ++k) {
    means[k] = _mm256_loadu_ps(statistics.means + done % kRgb + k * kLanes);
    deviations[k] = _mm256_loadu_ps(statistics.deviations + done % kRgb + k * kLanes);
  }
  // Two products whose sum rounds to level / 255, since the first is exact.
  const __m256 most = _mm256_set1_ps(257.0f / 65536), rest = _mm256_set1_ps(1.0 / 255 - 257.0 / 65536);
  while (done + kRgb * kLanes <= count) {
    for (int k = 0; k < kRgb; ++k, done += kLanes) {
      const __m256 level = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(levels + done)));
      _mm256_stream_ps(out + done, (level * most + level * rest - means[k]) / deviations[k]);
    }
  }
  _mm_sfence();
  normalise_range(levels, done, count, statistics, out);
}

}  // namespace

void normalise(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out) {
  stream_normalised(levels, count, statistics, out);
}

}  // namespace tensoryard::avx2
