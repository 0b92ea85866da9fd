// Four output rows are made at a time. Their source is filtered vertically into rows of signed samples (less
// 128). Then a byte permute brings each of 16 outputs its inputs, so the horizontal pass needs no
// transposing, and a tile of 16 x 4 pixels stays in registers until it is RGB.
#include "image/resize.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "../avx2/colour_factors.h"
#include "../avx2/entries.h"
#include "entries.h"
#include "image/kernels.h"
#include "vectors.h"

namespace tensoryard::avx512 {
namespace {

constexpr int kRows = 4, kLanes = sizeof(Vec) / sizeof(int32_t);
constexpr int kCoarseShift = kWeightBits - kCoarseWeightBits;

// The vertical filter, laid out for multiplying two rows at a time.
struct RowFilter {
  struct Pair {
    int64_t offsets[2];  // In bytes from the first row.
    uint32_t factors;    // Two 16-bit weights or, if coarse, two 8-bit weights twice.
  };

  RowFilter(const Filter& filter, int64_t stride, Scratch& scratch)
      : count(divide_up(filter.taps, 2)),
        coarse(filter.coarse),
        pairs(scratch.take<Pair>(filter.outputs * count)) {
    Pair* pair = pairs;
    for (int64_t y = 0; y < filter.outputs; ++y) {
      const int16_t* const weights = filter.weights + y * filter.taps;
      for (int64_t k = 0; k < filter.taps; k += 2, ++pair) {
        const bool has_second = k + 1 < filter.taps;
        uint32_t a = uint16_t(weights[k]), b = has_second ? uint16_t(weights[k + 1]) : 0;
        int64_t first = (filter.first[y] - filter.begin + k) * stride, second = first + has_second * stride;
        if (coarse && std::max(a, b) == 1 << kWeightBits) {
          // A weight of one does not fit a byte: read that row twice, at one half each.
          first = second = a > b ? first : second;
          a = b = 1 << (kWeightBits - 1);
        }
        *pair = {{first, second}, coarse ? ((a | b << 8) >> kCoarseShift) * 0x10001 : a | b << 16};
      }
    }
  }

  int64_t count;  // Of pairs for each output.
  bool coarse;
  Pair* pairs;
};

using Pairs = std::span<const RowFilter::Pair>;

TENSORYARD_AVX512_INLINE Vec weigh_coarsely(const uint8_t* source, Pairs pairs) {
  Words low{}, high{};
  for (const auto& [offsets, both] : pairs) {
    const Vec a = flip_sign(load(source + offsets[0])), b = flip_sign(load(source + offsets[1]));
    const Vec factors = _mm512_set1_epi32(both);
    low += Words(_mm512_maddubs_epi16(factors, _mm512_unpacklo_epi8(a, b)));
    high += Words(_mm512_maddubs_epi16(factors, _mm512_unpackhi_epi8(a, b)));
  }
  const Vec round_and_shift = _mm512_set1_epi16(1 << (15 - kCoarseWeightBits));
  return _mm512_packs_epi16(_mm512_mulhrs_epi16(Vec(low), round_and_shift),
                            _mm512_mulhrs_epi16(Vec(high), round_and_shift));
}

TENSORYARD_AVX512_INLINE Vec weigh_finely(const uint8_t* source, Pairs pairs) {
  const Ints start = Ints{} + (1 << (kWeightBits - 1)) - (128 << kWeightBits);
  Ints even_low = start, even_high = start, odd_low = start, odd_high = start;
  for (const auto& [offsets, both] : pairs) {
    const Vec a = load(source + offsets[0]), b = load(source + offsets[1]);
    const Vec factors = _mm512_set1_epi32(both), low_bytes = _mm512_set1_epi16(0xFF);
    const Vec low = _mm512_unpacklo_epi16(a, b), high = _mm512_unpackhi_epi16(a, b);
    even_low = add_word_products(even_low, low & low_bytes, factors);
    even_high = add_word_products(even_high, high & low_bytes, factors);
    odd_low = add_word_products(odd_low, _mm512_srli_epi16(low, 8), factors);
    odd_high = add_word_products(odd_high, _mm512_srli_epi16(high, 8), factors);
  }
  // Saturating to 16 bits clamps the high bytes, which are the samples.
  constexpr int kShift = kWeightBits - 8;
  const Vec even = pack(even_low >> kShift, even_high >> kShift),
            odd = pack(odd_low >> kShift, odd_high >> kShift);
  return _mm512_mask_blend_epi8(kOddBytes, _mm512_srli_epi16(even, 8), odd);
}

// Rows [top, top + count) of the vertical pass. `width` is at least a vector. kPairs is 0 if not a constant.
template <int kPairs, bool kCoarse>
TENSORYARD_AVX512 void filter_rows(const uint8_t* source, const RowFilter& filter, int64_t top, int64_t count,
                                   int64_t width, uint8_t* __restrict out, int64_t stride) {
  const size_t length = kPairs != 0 ? kPairs : filter.count;
  for (int64_t y = top; y < top + count; ++y, out += stride) {
    const Pairs pairs(filter.pairs + y * length, length);
    for (int64_t next = 0; next < width; next += sizeof(Vec)) {
      const int64_t x = std::min<int64_t>(next, width - sizeof(Vec));  // The last overlaps the one before.
      store(out + x, kCoarse ? weigh_coarsely(source + x, pairs) : weigh_finely(source + x, pairs));
    }
  }
}

using FilterRows = decltype(&filter_rows<0, false>);

// The usual short filters are unrolled.
FilterRows loop_for(const RowFilter& filter) {
  constexpr FilterRows kCoarse[] = {filter_rows<0, true>, filter_rows<1, true>, filter_rows<2, true>};
  constexpr FilterRows kFine[] = {filter_rows<0, false>, filter_rows<1, false>, filter_rows<2, false>,
                                  filter_rows<3, false>, filter_rows<4, false>};
  if (filter.coarse) return kCoarse[filter.count < std::ssize(kCoarse) ? filter.count : 0];
  return kFine[filter.count < std::ssize(kFine) ? filter.count : 0];
}

// The horizontal filter, in groups of 16 output bytes. Each round multiplies four inputs of every output, as
// bytes, or if the filter is not coarse two, as the high bytes of words.
struct ColumnFilter {
  struct alignas(Vec) Group {
    uint32_t indices[kLanes];  // Of a round's inputs, in the vector that it loads.
    int32_t rounding[kLanes];
    int64_t offset;  // Of the first round's vector in the row.
  };
  struct alignas(Vec) Factors {
    uint32_t lanes[kLanes];
  };

  static constexpr int taps_per_round(bool coarse) { return coarse ? 4 : 2; }

  int64_t rounds, advance;  // The latter is in bytes from round to round.
  Group* groups;
  Factors* factors;  // For each group and round.
};

// Nothing if a group's inputs lie too far apart for one vector.
template <int kChannels, bool kCoarse>
std::optional<ColumnFilter> group_outputs(const Filter filter, Scratch& scratch) {
  constexpr int kTaps = ColumnFilter::taps_per_round(kCoarse);
  const int64_t count = divide_up(filter.outputs, kLanes) * kChannels, rounds = divide_up(filter.taps, kTaps);
  const ColumnFilter result{rounds, kTaps * kChannels, scratch.take<ColumnFilter::Group>(count),
                            scratch.take<ColumnFilter::Factors>(count * rounds)};
  const auto pixel_of = [&](uint64_t byte) {
    return std::min<int64_t>(byte / kChannels, filter.outputs - 1);
  };
  for (int64_t g = 0; g < count; ++g) {
    ColumnFilter::Group& group = result.groups[g];
    const int64_t head = filter.first[pixel_of(g * kLanes)],
                  tail = filter.first[pixel_of(g * kLanes + kLanes - 1)];
    const int64_t least = std::min(head, tail);
    if ((std::abs(tail - head) + kTaps) * kChannels > int64_t{sizeof(Vec)}) return std::nullopt;
    group.offset = (least - filter.begin) * kChannels;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint64_t byte = g * kLanes + lane, x = pixel_of(byte);
      const uint32_t index = (filter.first[x] - least) * kChannels + byte % kChannels;
      group.indices[lane] = index * 0x01010101 + kChannels * (kCoarse ? 0x03020100 : 0x01000000);
      int32_t rounding = 1 << (kCoarse ? kCoarseWeightBits - 1 : kWeightBits + 7);
      for (int64_t round = 0, k = 0; round < rounds; ++round) {
        uint32_t factors = 0;
        for (int i = 0; i < kTaps && k < filter.taps; ++i, ++k) {
          uint32_t weight = uint16_t(filter.weights[x * filter.taps + k]) >> (kCoarse ? kCoarseShift : 0);
          // A weight of one does not fit a byte. With 255/256 and less rounding, every sample stays the same.
          if (kCoarse && weight == 256) --weight, --rounding;
          factors |= weight << (32 / kTaps * i);
        }
        result.factors[g * rounds + round].lanes[lane] = factors;
      }
      group.rounding[lane] = rounding;
    }
  }
  return result;
}

std::optional<ColumnFilter> column_filter(const Filter& filter, int64_t channels, Scratch& scratch) {
  if (channels == 1)
    return filter.coarse ? group_outputs<1, true>(filter, scratch) : group_outputs<1, false>(filter, scratch);
  return filter.coarse ? group_outputs<kRgb, true>(filter, scratch)
                       : group_outputs<kRgb, false>(filter, scratch);
}

// 16 x 4 signed samples of 16 bits. Each quarter of a vector has four of one row, and then four of the next.
struct Tile {
  Vec upper, lower;
};

template <bool kCoarse>
TENSORYARD_AVX512_INLINE Tile filter_columns(const uint8_t* rows, int64_t stride, const ColumnFilter& filter,
                                             int64_t g) {
  const ColumnFilter::Group& group = filter.groups[g];
  const Vec indices = load(group.indices);
  const Ints rounding = Ints(load(group.rounding));
  Ints sums[kRows] = {rounding, rounding, rounding, rounding};
  rows += group.offset;
  for (int64_t round = 0; round < filter.rounds; ++round, rows += filter.advance) {
    const Vec factors = load(&filter.factors[g * filter.rounds + round]);
    for (int y = 0; y < kRows; ++y) {
      const Vec inputs = load(rows + y * stride);
      sums[y] = kCoarse ? add_byte_products(sums[y], factors, _mm512_permutexvar_epi8(indices, inputs))
                        : add_word_products(sums[y], factors,
                                            _mm512_maskz_permutexvar_epi8(kOddBytes, indices, inputs));
    }
  }
  if (!kCoarse) {
    for (Ints& sum : sums) sum >>= kWeightBits;
  }
  return {_mm512_srai_epi16(pack(sums[0], sums[1]), 8), _mm512_srai_epi16(pack(sums[2], sums[3]), 8)};
}

// From Y, Cb and Cr.
TENSORYARD_AVX512_INLINE void convert_to_rgb(Vec& first, Vec& second, Vec& third) {
  using namespace avx2::colours;
  const Vec luma = first, cb = second, cr = third;
  const Vec twice_cb = _mm512_add_epi16(cb, cb), twice_cr = _mm512_add_epi16(cr, cr);
  const Ints half = Ints{} + kOne / 2;
  const Vec to_green = factor_pair(kCbToGreen, kCrToGreen + kOne);
  const Vec green = pack(add_word_products(half, _mm512_unpacklo_epi16(cb, cr), to_green) >> kColourBits,
                         add_word_products(half, _mm512_unpackhi_epi16(cb, cr), to_green) >> kColourBits);
  first = _mm512_add_epi16(_mm512_add_epi16(luma, cr),
                           _mm512_mulhrs_epi16(twice_cr, _mm512_set1_epi16(kTwiceCrToRed)));
  second = _mm512_add_epi16(_mm512_sub_epi16(luma, cr), green);
  third = _mm512_add_epi16(_mm512_add_epi16(luma, twice_cb),
                           _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(kCbToBlueRest)));
}

// Where the 48 bytes of each of two rows lie in three packed vectors, which are channels or else thirds.
template <bool kChannels>
constexpr auto kRowOrders = [] {
  std::array<std::array<uint8_t, sizeof(Vec)>, 2> orders{};
  constexpr int kStarts[] = {0, 8, sizeof(Vec)};
  for (int i = 0; i < kLanes * kRgb; ++i) {
    const int vector = kChannels ? i % kRgb : i / kLanes, lane = kChannels ? i / kRgb : i % kLanes;
    for (int y = 0; y < 2; ++y) orders[y][i] = kStarts[vector] + lane / 4 * 16 + y * 4 + lane % 4;
  }
  return orders;
}();

// Writes the bytes in `wanted` of as many of two rows as `count` leaves.
template <Layout kLayout>
TENSORYARD_AVX512_INLINE void write_two_rows(Vec first, Vec second, Vec third, uint8_t* out, int64_t stride,
                                             int64_t count, __mmask64 wanted) {
  if (kLayout == Layout::kYCbCr) convert_to_rgb(first, second, third);
  const Vec low = flip_sign(_mm512_packs_epi16(first, second)),
            high = flip_sign(_mm512_packs_epi16(third, third));
  for (int y = 0; y < 2 && y < count; ++y) {
    const Vec order = load(&kRowOrders<kLayout != Layout::kInterleavedRgb>[y]);
    __builtin_prefetch(out + (y + kRows) * stride);  // The output is seldom in the cache.
    _mm512_mask_storeu_epi8(out + y * stride, wanted, _mm512_permutex2var_epi8(low, order, high));
  }
}

// How one plane is resized.
struct Plan {
  int64_t width;  // Bytes of a source row to filter.
  RowFilter vertical;
  FilterRows filter_rows;
  ColumnFilter horizontal;
};

std::optional<Plan> plan_for(const Plane& plane, const Filters& filters, Scratch& scratch) {
  const int64_t width =
      round_up((filters.horizontal.end - filters.horizontal.begin) * plane.step, kPlaneSlack);
  if (width < int64_t{sizeof(Vec)}) return std::nullopt;
  const std::optional<ColumnFilter> horizontal = column_filter(filters.horizontal, plane.step, scratch);
  if (!horizontal) return std::nullopt;
  const RowFilter vertical(filters.vertical, plane.stride, scratch);
  return Plan{width, vertical, loop_for(vertical), *horizontal};
}

template <Layout kLayout, bool kCoarse>
TENSORYARD_AVX512 void draw(const std::array<const uint8_t*, kRgb> sources, const Plan full,
                            const Plan chroma, const Surface out, Scratch& scratch) {
  constexpr int kPlanes = kLayout == Layout::kYCbCr ? kRgb : 1;
  const int64_t stride = round_up(std::max(full.width, chroma.width), sizeof(Vec)) + sizeof(Vec);
  uint8_t* const rows = scratch.take<uint8_t>(kPlanes * kRows * stride);
  for (int64_t top = 0; top < out.height; top += kRows) {
    const int64_t count = std::min<int64_t>(kRows, out.height - top);
    for (int p = 0; p < kPlanes; ++p) {
      const Plan& plan = p == 0 ? full : chroma;
      plan.filter_rows(sources[p], plan.vertical, top, count, plan.width, rows + p * kRows * stride, stride);
    }
    for (int64_t g = 0; g * kLanes < out.width; ++g) {
      Tile tiles[kRgb];
#pragma GCC unroll 3
      for (int c = 0; c < kRgb; ++c) {
        if (kLayout == Layout::kInterleavedRgb) {
          tiles[c] = filter_columns<kCoarse>(rows, stride, full.horizontal, g * kRgb + c);
        } else if (c < kPlanes) {
          tiles[c] = filter_columns<kCoarse>(rows + c * kRows * stride, stride,
                                             (c == 0 ? full : chroma).horizontal, g);
        } else {
          tiles[c] = tiles[0];
        }
      }
      uint8_t* const corner = out.row(top) + g * kLanes * kRgb;
      const __mmask64 wanted = first_bytes(std::min<int64_t>(kLanes, out.width - g * kLanes) * kRgb);
      write_two_rows<kLayout>(tiles[0].upper, tiles[1].upper, tiles[2].upper, corner, out.stride, count,
                              wanted);
      write_two_rows<kLayout>(tiles[0].lower, tiles[1].lower, tiles[2].lower, corner + 2 * out.stride,
                              out.stride, count - 2, wanted);
    }
  }
}

template <bool kCoarse>
auto draw_for(Layout layout) {
  if (layout == Layout::kYCbCr) return draw<Layout::kYCbCr, kCoarse>;
  if (layout == Layout::kGrey) return draw<Layout::kGrey, kCoarse>;
  return draw<Layout::kInterleavedRgb, kCoarse>;
}

// False for a source that is very narrow, or that shrinks by more than about four.
bool try_resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
                Scratch& scratch) {
  // The plans of a long thin image are far larger than the image itself.
  constexpr int64_t kMaxSide = 1 << 16;
  if (std::max({full.horizontal.end - full.horizontal.begin, out.width, out.height}) > kMaxSide) return false;
  const Scratch::Loan loan(scratch);
  const Plane& chroma_plane = picture.planes[picture.plane_count() - 1];
  const bool alike =
      !picture.half_width && !picture.half_height && chroma_plane.stride == picture.planes[0].stride;
  const std::optional<Plan> full_plan = plan_for(picture.planes[0], full, scratch);
  const std::optional<Plan> chroma_plan =
      alike || !full_plan ? full_plan : plan_for(chroma_plane, chroma, scratch);
  if (!chroma_plan) return false;

  std::array<const uint8_t*, kRgb> sources{};
  for (int p = 0; p < picture.plane_count(); ++p) {
    const Filters& filters = p == 0 ? full : chroma;
    sources[p] = picture.planes[p].at(filters.horizontal.begin, filters.vertical.begin);
  }
  // Chroma's filter is coarse whenever the full one is, since it is made from that.
  const auto loop = full.horizontal.coarse ? draw_for<true>(picture.layout) : draw_for<false>(picture.layout);
  loop(sources, *full_plan, *chroma_plan, out, scratch);
  return true;
}

}  // namespace

void resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
            Scratch& scratch) {
  if (try_resize(picture, full, chroma, out, scratch)) return count_run(Kernel::kResize);
  avx2::resize(picture, full, chroma, out, scratch);
}

}  // namespace tensoryard::avx512
