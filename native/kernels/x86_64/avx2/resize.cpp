// Vectors filter well only across rows, so a strip of 32 output rows is made in four steps:
//   1. filter the source vertically;
//   2. transpose, so that each column of the strip is one vector;
//   3. filter those vectors, which is the horizontal pass, and convert their colours;
//   4. transpose back.
// Channels are separated and interleaved for free, by the choice of vector in step 3. Between steps 1
// and 4 samples are signed (less 128), as the byte multiplication wants.
#include "image/resize.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "colour_factors.h"
#include "entries.h"
#include "image/kernels.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

constexpr int64_t kStrip = sizeof(Vec);  // Rows in a strip.
constexpr int64_t kTile = kStrip / 2;    // Columns that are transposed at once.

// A filter laid out for multiplying two inputs at a time. Inputs are counted in bytes from the first.
struct PairedFilter {
  struct Output {
    int64_t offset;
    int64_t step;  // From input to input.
  };
  int64_t taps, pairs;
  bool coarse;
  Output* outputs;
  uint32_t* factors;  // For each output and pair: two 16-bit weights or, if coarse, two 8-bit weights twice.
};

PairedFilter pair_up(const Filter& filter, int64_t step, Scratch& scratch) {
  const int64_t taps = filter.taps, pairs = divide_up(taps, 2);
  auto* outputs = scratch.take<PairedFilter::Output>(filter.outputs);
  auto* factors = scratch.take<uint32_t>(filter.outputs * pairs);
  const auto coarse_pair = [](uint32_t a, uint32_t b) {
    return (a | b << 8) / (1 << (kWeightBits - kCoarseWeightBits)) * 0x10001;
  };
  for (int64_t i = 0; i < filter.outputs; ++i) {
    const int16_t* weights = filter.weights + i * taps;
    outputs[i] = {(filter.first[i] - filter.begin) * step, step};
    for (int64_t k = 0; k < taps; k += 2) {
      const uint32_t a = uint16_t(weights[k]), b = k + 1 < taps ? uint16_t(weights[k + 1]) : 0;
      factors[i * pairs + k / 2] = filter.coarse ? coarse_pair(a, b) : a | b << 16;
      if (filter.coarse && (a | b) == 1 << kWeightBits && a != b) {
        // A weight of one does not fit a byte: read that input twice, at one half each.
        outputs[i] = {outputs[i].offset + (k + (b != 0)) * step, 0};
        std::fill_n(factors + i * pairs, pairs, 0);
        factors[i * pairs] = coarse_pair((a | b) / 2, (a | b) / 2);
        break;
      }
    }
  }
  return {taps, pairs, filter.coarse, outputs, factors};
}

// 32 weighted sums of inputs that lie `step` bytes apart, as signed bytes. kTaps is 0 if not a constant.
template <int kTaps, bool kCoarse, bool kSignedInput>
TENSORYARD_AVX2_INLINE Vec weigh(const uint8_t* input, int64_t step, const uint32_t* factors, int64_t taps) {
  if (kTaps != 0) taps = kTaps;
  const Vec zero = _mm256_setzero_si256();
  Vec sums[4] = {zero, zero, zero, zero};
  for (int64_t k = 0; k < taps; k += 2, input += 2 * step) {
    Vec a = load(input), b = k + 1 < taps ? load(input + step) : a;
    // Coarse sums are made from signed bytes, and the others from unsigned ones.
    if (kCoarse != kSignedInput) a = flip_sign(a), b = flip_sign(b);
    const Vec pairs[2] = {_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)};
    const Vec factor = _mm256_set1_epi32(factors[k / 2]);
    for (int i = 0; i < 2; ++i) {
      if (kCoarse) {
        sums[i] = _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(factor, pairs[i]));
      } else {
        const Vec low = _mm256_unpacklo_epi8(pairs[i], zero), high = _mm256_unpackhi_epi8(pairs[i], zero);
        sums[2 * i] = _mm256_add_epi32(sums[2 * i], _mm256_madd_epi16(low, factor));
        sums[2 * i + 1] = _mm256_add_epi32(sums[2 * i + 1], _mm256_madd_epi16(high, factor));
      }
    }
  }
  if (kCoarse) {
    const Vec round_and_shift = _mm256_set1_epi16(1 << (15 - kCoarseWeightBits));
    return _mm256_packs_epi16(_mm256_mulhrs_epi16(sums[0], round_and_shift),
                              _mm256_mulhrs_epi16(sums[1], round_and_shift));
  }
  const Vec half = _mm256_set1_epi32(1 << (kWeightBits - 1));
  for (Vec& sum : sums) sum = _mm256_srai_epi32(_mm256_add_epi32(sum, half), kWeightBits);
  return flip_sign(
      _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3])));
}

// Step 1: outputs [top, top + count) of the filter become rows of `width` bytes, a multiple of 32.
template <int kTaps, bool kCoarse>
TENSORYARD_AVX2 void filter_rows(const uint8_t* source, const PairedFilter filter, int64_t top, int64_t count,
                                 int64_t width, uint8_t* __restrict rows) {
  for (int64_t y = top; y < top + count; ++y, rows += width) {
    const auto [offset, step] = filter.outputs[y];
    const uint32_t* factors = filter.factors + y * filter.pairs;
    uint32_t in_registers[kTaps / 2 + 1];
    if (kTaps != 0) factors = std::copy_n(factors, (kTaps + 1) / 2, in_registers) - (kTaps + 1) / 2;
    for (int64_t x = 0; x < width; x += sizeof(Vec)) {
      store(rows + x, weigh<kTaps, kCoarse, false>(source + offset + x, step, factors, filter.taps));
    }
  }
}

// Step 3: fills one channel of `count` pixels.
template <int kTaps, bool kCoarse>
TENSORYARD_AVX2 void filter_columns(const Vec* columns, const PairedFilter filter, int64_t count,
                                    Vec* pixels) {
  for (int64_t x = 0; x < count; ++x) {
    const auto [offset, step] = filter.outputs[x];
    const uint8_t* input = reinterpret_cast<const uint8_t*>(columns) + offset;
    pixels[x * kRgb] =
        weigh<kTaps, kCoarse, true>(input, step, filter.factors + x * filter.pairs, filter.taps);
  }
}

// Calls run<kTaps, kCoarse>(), so that the usual short filters are unrolled.
template <typename Run>
void specialise(const PairedFilter& filter, Run run) {
  if (!filter.coarse) return run.template operator()<0, false>();
  switch (filter.taps) {
    case 1:
      return run.template operator()<1, true>();
    case 2:
      return run.template operator()<2, true>();
    case 3:
      return run.template operator()<3, true>();
    case 4:
      return run.template operator()<4, true>();
    case 5:
      return run.template operator()<5, true>();
    case 6:
      return run.template operator()<6, true>();
    default:
      return run.template operator()<0, true>();
  }
}

// Transposes the 16 x 16 bytes in each half. Four perfect shuffles swap the row and column numbers.
TENSORYARD_AVX2_INLINE void transpose(Vec (&tile)[kTile]) {
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Vec mixed[kTile];
    for (int i = 0; i < kTile / 2; ++i) {
      mixed[2 * i] = _mm256_unpacklo_epi8(tile[i], tile[i + kTile / 2]);
      mixed[2 * i + 1] = _mm256_unpackhi_epi8(tile[i], tile[i + kTile / 2]);
    }
    for (int i = 0; i < kTile; ++i) tile[i] = mixed[i];
  }
}

// Step 2.
TENSORYARD_AVX2 void rows_to_columns(const uint8_t* rows, int64_t width, Vec* columns) {
  for (int64_t x = 0; x < width; x += kTile) {
    Vec tile[kTile];
    for (int y = 0; y < kTile; ++y) {
      tile[y] = load_halves(rows + y * width + x, rows + (y + kTile) * width + x);
    }
    transpose(tile);
    for (int i = 0; i < kTile; ++i) columns[x + i] = tile[i];
  }
}

// Step 4.
TENSORYARD_AVX2 void columns_to_rows(const Vec* columns, int64_t width, uint8_t* rows) {
  for (int64_t x = 0; x < width; x += kTile) {
    Vec tile[kTile];
    for (int i = 0; i < kTile; ++i) tile[i] = flip_sign(columns[x + i]);
    transpose(tile);
    for (int y = 0; y < kTile; ++y) {
      store_halves(rows + y * width + x, rows + (y + kTile) * width + x, tile[y]);
    }
  }
}

template <int kHalf>
TENSORYARD_AVX2_INLINE Vec widen(Vec bytes) {
  return _mm256_srai_epi16(kHalf ? _mm256_unpackhi_epi8(bytes, bytes) : _mm256_unpacklo_epi8(bytes, bytes),
                           8);
}

using namespace colours;

// Converts half of a column of pixels.
template <int kHalf>
TENSORYARD_AVX2_INLINE void convert_half(const Vec* pixel, Vec (&rgb)[kRgb]) {
  const Vec luma = widen<kHalf>(pixel[0]), cb = widen<kHalf>(pixel[1]), cr = widen<kHalf>(pixel[2]);
  const Vec twice_cb = _mm256_add_epi16(cb, cb), twice_cr = _mm256_add_epi16(cr, cr);
  rgb[0] = _mm256_add_epi16(_mm256_add_epi16(luma, cr),
                            _mm256_mulhrs_epi16(twice_cr, _mm256_set1_epi16(kTwiceCrToRed)));
  rgb[2] = _mm256_add_epi16(_mm256_add_epi16(luma, twice_cb),
                            _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(kCbToBlueRest)));
  Vec green[2] = {_mm256_unpacklo_epi16(cb, cr), _mm256_unpackhi_epi16(cb, cr)};
  for (Vec& sum : green) {
    sum = _mm256_madd_epi16(sum, factor_pair(kCbToGreen, kCrToGreen + kOne));
    sum = _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(kOne / 2)), kColourBits);
  }
  rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(luma, cr), _mm256_packs_epi32(green[0], green[1]));
}

TENSORYARD_AVX2 void convert_to_rgb(Layout layout, Vec* pixels, int64_t count) {
  for (Vec* pixel = pixels; pixel < pixels + count * kRgb; pixel += kRgb) {
    if (layout == Layout::kGrey) {
      pixel[1] = pixel[2] = pixel[0];
    } else {
      Vec low[kRgb], high[kRgb];
      convert_half<0>(pixel, low);
      convert_half<1>(pixel, high);
      for (int c = 0; c < kRgb; ++c) pixel[c] = _mm256_packs_epi16(low[c], high[c]);
    }
  }
}

// Byte i of 48 interleaved ones is sample i / 3 of plane i % 3. For each 16 of them, a shuffle for each
// plane.
constexpr auto kInterleavings = [] {
  std::array<std::array<std::array<int8_t, sizeof(Vec)>, kRgb>, kRgb> shuffles{};
  for (int i = 0; i < kTile * kRgb; ++i) {
    for (int c = 0; c < kRgb; ++c) {
      auto& shuffle = shuffles[i / kTile][c];
      shuffle[i % kTile] = shuffle[i % kTile + kTile] = i % kRgb == c ? i / kRgb : -1;
    }
  }
  return shuffles;
}();

// Converts 32 pixels of a row.
TENSORYARD_AVX2_INLINE void convert_run(const Picture& picture, int64_t x, int64_t y, uint8_t* out) {
  Vec samples[kRgb], low[kRgb], high[kRgb];
  for (int c = 0; c < kRgb; ++c) samples[c] = flip_sign(load(picture.planes[c].at(x, y)));
  convert_half<0>(samples, low);
  convert_half<1>(samples, high);
  for (int c = 0; c < kRgb; ++c) samples[c] = flip_sign(_mm256_packs_epi16(low[c], high[c]));
  for (int part = 0; part < kRgb; ++part) {
    Vec bytes = _mm256_setzero_si256();
    for (int c = 0; c < kRgb; ++c)
      bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(samples[c], load(&kInterleavings[part][c])));
    store_halves(out + part * kTile, out + (kRgb + part) * kTile, bytes);
  }
}

// How one plane is resized.
struct Plan {
  int64_t width;  // Bytes of a source row to filter.
  PairedFilter vertical, horizontal;

  Plan(const Plane& plane, const Filters& filters, Scratch& scratch)
      : width(round_up((filters.horizontal.end - filters.horizontal.begin) * plane.step, sizeof(Vec))),
        vertical(pair_up(filters.vertical, plane.stride, scratch)),
        horizontal(pair_up(filters.horizontal, plane.step * sizeof(Vec), scratch)) {}
};

TENSORYARD_AVX2 void convert_rows(const Picture picture, const Rect region, const Surface out) {
  for (int64_t y = 0; y < region.height; ++y) {
    for (int64_t next = 0; next < region.width; next += kStrip) {
      const int64_t x = std::min(next, region.width - kStrip);  // The last run overlaps the one before.
      convert_run(picture, region.left + x, region.top + y, out.row(y) + x * kRgb);
    }
  }
}

}  // namespace

void convert_colours(const Picture& picture, const Rect& region, const Surface& out, Scratch& scratch) {
  if (picture.layout != Layout::kYCbCr || region.width < kStrip)
    return convert_by_resizing(picture, region, out, scratch);
  convert_rows(picture, region, out);
}

void resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
            Scratch& scratch) {
  // A strip of a long thin image is far larger than the image itself.
  constexpr int64_t kMaxWidth = 1 << 18;
  if (std::max(full.horizontal.end - full.horizontal.begin, out.width) > kMaxWidth)
    return resize_portable(picture, full, chroma, out, scratch);
  count_run(Kernel::kResize);
  const Plan full_plan(picture.planes[0], full, scratch);
  const Plane& chroma_plane = picture.planes[picture.plane_count() - 1];
  const bool alike = !picture.half_width && chroma_plane.stride == picture.planes[0].stride;
  const Plan chroma_plan = alike ? full_plan : Plan(chroma_plane, chroma, scratch);
  const int64_t out_width = round_up(out.width * kRgb, kTile);
  const int64_t widest = std::max(full_plan.width, chroma_plan.width);
  uint8_t* rows = scratch.take<uint8_t>(kStrip * std::max(widest, out_width));
  Vec* columns = scratch.take<Vec>(widest);
  Vec* pixels = scratch.take<Vec>(out_width);

  for (int64_t top = 0; top < out.height; top += kStrip) {
    const int64_t count = std::min(kStrip, out.height - top);
    for (int p = 0; p < picture.plane_count(); ++p) {
      const Plane& plane = picture.planes[p];
      const Filters& filters = p == 0 ? full : chroma;
      const Plan& plan = p == 0 ? full_plan : chroma_plan;
      const uint8_t* source = plane.at(filters.horizontal.begin, filters.vertical.begin);
      specialise(plan.vertical, [&]<int kTaps, bool kCoarse>() {
        filter_rows<kTaps, kCoarse>(source, plan.vertical, top, count, plan.width, rows);
      });
      rows_to_columns(rows, plan.width, columns);
      specialise(plan.horizontal, [&]<int kTaps, bool kCoarse>() {
        for (int64_t c = 0; c < plane.step; ++c) {
          filter_columns<kTaps, kCoarse>(columns + c, plan.horizontal, out.width, pixels + p + c);
        }
      });
    }
    if (picture.layout != Layout::kInterleavedRgb) convert_to_rgb(picture.layout, pixels, out.width);
    // By way of `rows`, because the output is seldom in the cache and is best written in order.
    columns_to_rows(pixels, out_width, rows);
    for (int64_t y = 0; y < count; ++y) std::memcpy(out.row(top + y), rows + y * out_width, out.width * kRgb);
  }
}

}  // namespace tensoryard::avx2
