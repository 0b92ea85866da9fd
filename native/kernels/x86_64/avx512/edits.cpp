#pragma GCC diagnostic ignored "-Wpsabi"  // Vectors pass only between functions that are inlined.

#include "entries.h"
#include "image/edit_formulas.h"
#include "vectors.h"

namespace tensoryard::avx512 {
namespace {

constexpr int64_t kLanes = sizeof(Ints) / sizeof(int32_t);

template <int kChannel>
TENSORYARD_AVX512_INLINE Ints channel_of(Vec pixels) {
  constexpr __mmask64 kLowBytes = 0x1111'1111'1111'1111;
  const Ints first_bytes = {0, 3, 6, 9, 12, 15, 18, 21, 24, 27, 30, 33, 36, 39, 42, 45};
  return Ints(_mm512_maskz_permutexvar_epi8(kLowBytes, Vec(first_bytes + kChannel), pixels));
}

// Where each byte of 16 pixels lies after packing, which leaves four of each channel in every quarter.
constexpr auto kInterleaving = [] {
  std::array<uint8_t, sizeof(Vec)> order{};
  for (int i = 0; i < kLanes * kRgb; ++i) order[i] = i / kRgb / 4 * 16 + i % kRgb * 4 + i / kRgb % 4;
  return order;
}();

struct Vectors {
  template <bool kWrite, typename Visit>
  TENSORYARD_AVX512 __attribute__((flatten)) static int64_t visit_pixels(uint8_t* pixels, int64_t count,
                                                                         Visit visit, int32_t& sum) {
    Ints sums{};
    int64_t done = 0;
    // Whole vectors would reach into the pixels before or after, and a load would wait for the last store.
    for (; done + kLanes <= count; done += kLanes, pixels += kLanes * kRgb) {
      const __m256i head = _mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(pixels));
      const Vec bytes =
          _mm512_inserti32x4(_mm512_castsi256_si512(head), load_quarter(pixels + sizeof head), 2);
      Ints r = channel_of<0>(bytes), g = channel_of<1>(bytes), b = channel_of<2>(bytes);
      visit(r, g, b);
      if (!kWrite) {
        sums += r;
        continue;
      }
      const Vec packed =
          _mm512_permutexvar_epi8(load(&kInterleaving), _mm512_packus_epi16(pack(r, g), pack(b, b)));
      _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(pixels), _mm512_castsi512_si256(packed));
      _mm_storeu_si128(reinterpret_cast<__m128i_u*>(pixels + sizeof head),
                       _mm512_extracti32x4_epi32(packed, 2));
    }
    sum += _mm512_reduce_add_epi32(Vec(sums));
    return done;
  }

  template <typename Change>
  TENSORYARD_AVX512 __attribute__((flatten)) static int64_t change_levels(uint8_t* levels, int64_t count,
                                                                          Change change) {
    int64_t done = 0;
    for (; done + 4 * kLanes <= count; done += 4 * kLanes) {
      const Vec bytes = load(levels + done), zero = _mm512_setzero_si512();
      const Vec low = _mm512_unpacklo_epi8(bytes, zero), high = _mm512_unpackhi_epi8(bytes, zero);
      Ints parts[] = {Ints(_mm512_unpacklo_epi16(low, zero)), Ints(_mm512_unpackhi_epi16(low, zero)),
                      Ints(_mm512_unpacklo_epi16(high, zero)), Ints(_mm512_unpackhi_epi16(high, zero))};
      for (Ints& part : parts) change(part);
      store(levels + done, _mm512_packus_epi16(pack(parts[0], parts[1]), pack(parts[2], parts[3])));
    }
    return done;
  }
};

}  // namespace

void edit_colours(const Step& step, const Surface& canvas) { edit_colours_with<Vectors>(step, canvas); }

}  // namespace tensoryard::avx512
