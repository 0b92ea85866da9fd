#pragma GCC diagnostic ignored "-Wpsabi"  // Vectors pass only between functions that are inlined.

#include "entries.h"
#include "image/edit_formulas.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

using Ints = int32_t __attribute__((vector_size(sizeof(Vec))));
constexpr int64_t kLanes = sizeof(Ints) / sizeof(int32_t);

// Each half of a vector has four pixels: the first half in its bytes 0 to 11, and the second in 4 to 15.
template <int kChannel>
TENSORYARD_AVX2_INLINE Ints channel_of(Vec pixels) {
  const Vec first_bytes = _mm256_setr_epi32(0, 3, 6, 9, 4, 7, 10, 13);
  return Ints(_mm256_shuffle_epi8(pixels, _mm256_add_epi32(first_bytes, _mm256_set1_epi32(kChannel - 256))));
}

struct Vectors {
  template <bool kWrite, typename Visit>
  TENSORYARD_AVX2 __attribute__((flatten)) static int64_t visit_pixels(uint8_t* pixels, int64_t count,
                                                                       Visit visit, int32_t& sum) {
    Ints sums{};
    const Vec interleave = in_both_halves(_mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, 0, 0, 0, 0));
    int64_t done = 0;
    for (; done + kLanes <= count; done += kLanes, pixels += kLanes * kRgb) {
      const Vec bytes = load_halves(pixels, pixels + 8);
      Ints r = channel_of<0>(bytes), g = channel_of<1>(bytes), b = channel_of<2>(bytes);
      visit(r, g, b);
      if (!kWrite) {
        sums += r;
        continue;
      }
      Vec packed =
          _mm256_packus_epi16(_mm256_packs_epi32(Vec(r), Vec(g)), _mm256_packs_epi32(Vec(b), Vec(b)));
      packed = _mm256_shuffle_epi8(packed, interleave);
      packed = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
      _mm_storeu_si128(reinterpret_cast<__m128i_u*>(pixels), _mm256_castsi256_si128(packed));
      _mm_storeu_si64(pixels + 16, _mm256_extracti128_si256(packed, 1));
    }
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return done;
  }

  template <typename Change>
  TENSORYARD_AVX2 __attribute__((flatten)) static int64_t change_levels(uint8_t* levels, int64_t count,
                                                                        Change change) {
    int64_t done = 0;
    for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
      const Vec bytes = load(levels + done), zero = _mm256_setzero_si256();
      const Vec low = _mm256_unpacklo_epi8(bytes, zero), high = _mm256_unpackhi_epi8(bytes, zero);
      Ints parts[] = {Ints(_mm256_unpacklo_epi16(low, zero)), Ints(_mm256_unpackhi_epi16(low, zero)),
                      Ints(_mm256_unpacklo_epi16(high, zero)), Ints(_mm256_unpackhi_epi16(high, zero))};
      for (Ints& part : parts) change(part);
      store(levels + done, _mm256_packus_epi16(_mm256_packs_epi32(Vec(parts[0]), Vec(parts[1])),
                                               _mm256_packs_epi32(Vec(parts[2]), Vec(parts[3]))));
    }
    return done;
  }
};

}  // namespace

void edit_colours(const Step& step, const Surface& canvas) { edit_colours_with<Vectors>(step, canvas); }

}  // namespace tensoryard::avx2
