// Each pixel is a weighted sum of 4 x 4 pixels, with weights from a table. The source is first copied with
// its edges repeated, so that no sum needs to look out for them.
#include "warp.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "canvas.h"
#include "kernels.h"
#include "resize.h"
#include "walk.h"

#ifdef TENSORYARD_AVX2
#include "avx2.h"
#endif

namespace tensoryard::image {
namespace {

constexpr int kPositionBits = 32, kPhaseBits = 8;  // Weights are known for every 256th of a pixel.
constexpr int kTaps = 4, kMargin = 2;
constexpr int kTapBits = 14, kDroppedBits = 8;  // The sum along a row is cut to 16 bits.
constexpr int kSumBits = 2 * kTapBits - kDroppedBits;

using Weights = std::array<int16_t, kTaps>;
using WeightTable = std::array<Weights, 1 << kPhaseBits>;

// Pillow's warps have a sharper cubic than its resizes.
constexpr WeightTable weight_table(bool cubic) {
  WeightTable table{};
  for (size_t phase = 0; phase < table.size(); ++phase) {
    const double t = static_cast<double>(phase) / table.size();
    const auto fixed = [](double weight) -> int16_t { return weight * (1 << kTapBits); };
    Weights& weights = table[phase];
    weights = {0, 0, fixed(t), 0};
    if (cubic)
      weights = {fixed(-t * (1 - t) * (1 - t)), 0, fixed(t * (1 + t - t * t)), fixed(t * t * (t - 1))};
    weights[1] = (1 << kTapBits) - weights[0] - weights[2] - weights[3];
  }
  return table;
}

constexpr WeightTable kLinear = weight_table(false), kCubic = weight_table(true);

// Both truncate, as Pillow does, and write one spare byte.
struct SumPortable {
  void operator()(const uint8_t* corner, int64_t stride, const Weights& across, const Weights& down,
                  uint8_t* out) const {
    int sums[kRgb + 1] = {};
    for (int y = 0; y < kTaps; ++y, corner += stride) {
      for (int c = 0; c <= kRgb; ++c) {
        int row = 0;
        for (int x = 0; x < kTaps; ++x) row += across[x] * corner[x * kRgb + c];
        sums[c] += down[y] * (row >> kDroppedBits);
      }
    }
    for (int c = 0; c <= kRgb; ++c) out[c] = std::clamp(sums[c] >> kSumBits, 0, 255);
  }
};

#ifdef TENSORYARD_AVX2
struct SumAvx2 {
  TENSORYARD_AVX2 void operator()(const uint8_t* corner, int64_t stride, const Weights& across,
                                  const Weights& down, uint8_t* out) const {
    // The even rows are in the two halves of one vector, and the odd rows in another.
    const Vec even = along_rows(load_halves(corner, corner + 2 * stride), across);
    const Vec odd = along_rows(load_halves(corner + stride, corner + 3 * stride), across);
    const Vec rows = _mm256_blend_epi16(_mm256_srli_epi32(even, kDroppedBits),
                                        _mm256_slli_epi32(odd, 16 - kDroppedBits), 0b10101010);
    const Vec halves = _mm256_madd_epi16(rows, _mm256_blend_epi32(pair(down, 0), pair(down, 2), 0b11110000));
    __m128i sum = _mm_add_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
    sum = _mm_packs_epi32(_mm_srai_epi32(sum, kSumBits), sum);
    _mm_storeu_si32(out, _mm_packus_epi16(sum, sum));
  }

  TENSORYARD_AVX2_INLINE static Vec pair(const Weights& weights, int first) {
    int32_t both;
    std::memcpy(&both, &weights[first], sizeof both);
    return _mm256_set1_epi32(both);
  }

  TENSORYARD_AVX2_INLINE static Vec along_rows(Vec pixels, const Weights& weights) {
    const Vec left = in_both_halves(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const Vec right =
        in_both_halves(_mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    return _mm256_add_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(pixels, left), pair(weights, 0)),
                            _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, right), pair(weights, 2)));
  }
};
#endif

Surface with_margins(const Surface& source, Scratch& scratch) {
  const Surface wider = new_surface({source.width + 2 * kMargin, source.height + 2 * kMargin}, scratch);
  for (int64_t y = 0; y < wider.height; ++y) {
    const uint8_t* from = source.row(std::clamp<int64_t>(y - kMargin, 0, source.height - 1));
    uint8_t* row = wider.row(y);
    std::memcpy(row + kMargin * kRgb, from, source.width * kRgb);
    for (int x = 0; x < kMargin; ++x) {
      std::memcpy(row + x * kRgb, from, kRgb);
      std::memcpy(row + (wider.width - 1 - x) * kRgb, from + (source.width - 1) * kRgb, kRgb);
    }
  }
  return wider;
}

template <typename Sum, typename Walk>
void warp_rows(const Surface wider, const Step& step, const Walk walk, const Surface out,
               uint8_t* const row) {
  const WeightTable& table = Interpolation{step.mode} == Interpolation::kBicubic ? kCubic : kLinear;
  const Colour fill = colour_of(step);
  const uint64_t right = (wider.width - 2 * kMargin) << kPositionBits;
  const uint64_t bottom = (wider.height - 2 * kMargin) << kPositionBits;
  // From a pixel's centre to its first tap in `wider`, rounded to the nearest phase.
  constexpr int kPhaseShift = kPositionBits - kPhaseBits;
  constexpr uint64_t kToFirstTap = (1ull << (kPositionBits - 1)) + (1ull << (kPhaseShift - 1));
  for (int64_t line = 0; line < out.height; ++line) {
    uint8_t* pixel = row;
    walk.along(line, out.width, [&](uint64_t x, uint64_t y) {
      if (x < right && y < bottom) {
        const uint64_t left = (x + kToFirstTap) >> kPhaseShift, top = (y + kToFirstTap) >> kPhaseShift;
        Sum()(wider.row(top >> kPhaseBits) + (left >> kPhaseBits) * kRgb, wider.stride,
              table[left % table.size()], table[top % table.size()], pixel);
      } else {
        std::memcpy(pixel, fill.data(), kRgb);
      }
      pixel += kRgb;
    });
    std::memcpy(out.row(line), row, out.width * kRgb);
  }
}

struct Interval {
  int64_t first = 0, count = 0;
};

// The outputs whose positions lie inside an axis of `length`.
Interval inside(int64_t start, int64_t step, int64_t outputs, int64_t length) {
  Interval found;
  for (int64_t i = 0; i < outputs; ++i) {
    const bool is_inside =
        static_cast<uint64_t>((start + i * step) >> kPositionBits) < static_cast<uint64_t>(length);
    if (is_inside && found.count++ == 0) found.first = i;
  }
  return found;
}

// A warp that only scales and shifts is a resize, whose kernel is several times as fast.
void scale_and_shift(const Surface& source, const Step& step, const Surface& out, Scratch& scratch) {
  const AffineWalk walk(step, kPositionBits);
  const Interval columns = inside(walk.first_x, walk.x_across, out.width, source.width);
  const Interval rows = inside(walk.first_y, walk.y_down, out.height, source.height);
  if (columns.count < out.width || rows.count < out.height) fill(out, colour_of(step));
  if (columns.count == 0 || rows.count == 0) return;
  const Filters filters{sampling_filter(walk.first_x + columns.first * walk.x_across, walk.x_across,
                                        columns.count, source.width, scratch),
                        sampling_filter(walk.first_y + rows.first * walk.y_down, walk.y_down, rows.count,
                                        source.height, scratch)};
  resize(source.picture(), filters, filters, out.part({columns.first, rows.first, columns.count, rows.count}),
         scratch);
}

}  // namespace

void warp(const Surface& source, const Step& step, const Surface& out, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  if (step.keeps_axes_apart() && Interpolation{step.mode} == Interpolation::kBilinear)
    return scale_and_shift(source, step, out, scratch);
  const Surface wider = with_margins(source, scratch);
  uint8_t* const row = scratch.take<uint8_t>(out.width * kRgb + 1);
  with_walk(step, kPositionBits, [&](const auto& walk) {
#ifdef TENSORYARD_AVX2
    if (use_avx2()) return run_with_avx2([&] { warp_rows<SumAvx2>(wider, step, walk, out, row); });
#endif
    warp_rows<SumPortable>(wider, step, walk, out, row);
  });
}

}  // namespace tensoryard::image
