#include "image/output.h"

#include <algorithm>

#include "entries.h"
#include "vectors.h"

namespace tensoryard::avx512 {
namespace {

constexpr int64_t kLanes = sizeof(Vec) / sizeof(float);

struct Normaliser {
  Normaliser() = default;
  TENSORYARD_AVX512_INLINE Normaliser(__m512 means, __m512 deviations)
      : means(means), deviations(deviations), reciprocals(1 / deviations) {}

  // Division is slower than memory. A product, corrected by its remainder, is nearly always the same number.
  template <bool kDivides>
  TENSORYARD_AVX512_INLINE __m512 apply(Vec levels) const {
    // Two products whose sum rounds to level / 255, since the first is exact.
    const __m512 level = _mm512_cvtepi32_ps(levels),
                 rest = level * static_cast<float>(1.0 / 255 - 257.0 / 65536);
    const __m512 centred = _mm512_fmadd_ps(level, _mm512_set1_ps(257.0f / 65536), rest) - means;
    if (kDivides) return centred / deviations;
    const __m512 product = centred * reciprocals;
    return _mm512_fmadd_ps(_mm512_fnmadd_ps(product, deviations, centred), reciprocals, product);
  }

  __m512 means, deviations, reciprocals;
};

TENSORYARD_AVX512 bool needs_division(const RowStatistics& statistics) {
  __mmask16 differences = 0;
  for (int c = 0; c < kRgb; ++c) {
    const Normaliser channel(_mm512_set1_ps(statistics.means[c]), _mm512_set1_ps(statistics.deviations[c]));
    Ints levels = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (; levels[0] < 256; levels += int{kLanes})
      differences |= _mm512_cmpneq_epi32_mask(Vec(channel.apply<true>(Vec(levels))),
                                              Vec(channel.apply<false>(Vec(levels))));
  }
  return differences != 0;
}

// A batch is far larger than the cache, so these stores go around it.
template <bool kDivides>
TENSORYARD_AVX512 void stream_normalised(const uint8_t* levels, int64_t count,
                                         const RowStatistics& statistics, float* out) {
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(out) % sizeof(Vec) / sizeof(float), count);
  normalise_range(levels, 0, done, statistics, out);
  Normaliser normalisers[kRgb];
  for (int k = 0; k < kRgb; ++k) {
    const int64_t first = done % kRgb + k * kLanes;
    normalisers[k] = {_mm512_loadu_ps(statistics.means + first),
                      _mm512_loadu_ps(statistics.deviations + first)};
  }
  while (done + kRgb * kLanes <= count) {
    for (int k = 0; k < kRgb; ++k, done += kLanes)
      _mm512_stream_ps(out + done,
                       normalisers[k].apply<kDivides>(_mm512_cvtepu8_epi32(load_quarter(levels + done))));
  }
  _mm_sfence();
  normalise_range(levels, done, count, statistics, out);
}

}  // namespace

void normalise(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out) {
  constexpr int64_t kLeastToCheck = 4 * kRgb * 256;
  const bool divides = count < kLeastToCheck || needs_division(statistics);
  (divides ? stream_normalised<true> : stream_normalised<false>)(levels, count, statistics, out);
}

}  // namespace tensoryard::avx512
