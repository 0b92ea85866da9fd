// A Gaussian blur widens each row to 16 bits once, and filters down the columns and then along the row.
// Neither pass cares which channel a value is of, and both add the two inputs that share a weight before they
// multiply.
#include "blur.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels.h"
#include "nearest.h"

namespace tensoryard::image {
namespace {

constexpr int kTapBits = 15;
constexpr int kFractionBits = 6;  // Of the 16-bit values. The sum of two still fits.
constexpr int kMaxUnrolled = 8;   // Pairs, which is enough for a sigma of 2.

// Element k weighs the inputs k before and k after the centre. The centre counts as two, at half its weight.
using Taps = std::vector<int16_t>;

// From shares for the distances 0, 1, ... The farthest are dropped while they cannot move a quarter of a
// level.
Taps taps_of(std::vector<double> shares) {
  const double total = 2 * std::accumulate(shares.begin(), shares.end(), 0.0) - shares[0];
  for (double dropped = 0; shares.size() > 1 && (dropped += 2 * shares.back()) < total / 1024;)
    shares.pop_back();
  Taps taps(shares.size());
  double sum = 0;
  int given = 0;
  for (size_t k = taps.size() - 1; k > 0; --k) {
    sum += shares[k];
    taps[k] = std::lround(sum / total * (1 << kTapBits)) - given;
    given += taps[k];
  }
  taps[0] = (1 << (kTapBits - 1)) - given;
  return taps;
}

Taps gaussian_taps(double sigma, int64_t length) {
  std::vector<double> shares(std::min<double>(length / 2, 5 * sigma + 1) + 1, 1.0);
  for (size_t k = 1; k < shares.size(); ++k) shares[k] = std::exp(-0.5 * (k / sigma) * (k / sigma));
  return taps_of(std::move(shares));
}

// Compilers know this as one instruction.
int16_t multiply(int16_t value, int16_t tap) { return ((value * tap >> (kTapBits - 1)) + 1) >> 1; }

// Elements -k and k are the two rows of values that tap k weighs.
using Inputs = const int16_t* const*;

template <int kPairs>
void weigh_pairs(const Taps& all_taps, Inputs inputs, int64_t count, int16_t* __restrict sums) {
  const int16_t *before[kPairs], *after[kPairs];
  int16_t taps[kPairs];
  for (int k = 0; k < kPairs; ++k) before[k] = inputs[-k], after[k] = inputs[k], taps[k] = all_taps[k];
  for (int64_t i = 0; i < count; ++i) {
    int16_t sum = 0;
#pragma GCC unroll 8
    for (int k = 0; k < kPairs; ++k) sum += multiply(before[k][i] + after[k][i], taps[k]);
    sums[i] = sum;
  }
}

// For long filters, where the rounding errors of 16-bit products would add up.
void weigh_exactly(const Taps& taps, Inputs inputs, int64_t count, int16_t* sums) {
  constexpr int64_t kRun = 256;
  for (int64_t start = 0; start < count; start += kRun) {
    const int64_t length = std::min(kRun, count - start);
    int32_t wide[kRun] = {};
    for (int64_t k = 0; k < std::ssize(taps); ++k) {
      const int16_t *before = inputs[-k] + start, *after = inputs[k] + start, tap = taps[k];
      for (int64_t i = 0; i < length; ++i) wide[i] += static_cast<int16_t>(before[i] + after[i]) * tap;
    }
    for (int64_t i = 0; i < length; ++i) sums[start + i] = (wide[i] + (1 << (kTapBits - 1))) >> kTapBits;
  }
}

template <size_t kPairs = 1>
void weigh(const Taps& taps, Inputs inputs, int64_t count, int16_t* sums) {
  if constexpr (kPairs > kMaxUnrolled) {
    weigh_exactly(taps, inputs, count, sums);
  } else if (taps.size() == kPairs) {
    weigh_pairs<kPairs>(taps, inputs, count, sums);
  } else {
    weigh<kPairs + 1>(taps, inputs, count, sums);
  }
}

void widen(const uint8_t* __restrict levels, int64_t count, int16_t* __restrict values) {
  for (int64_t i = 0; i < count; ++i) values[i] = levels[i] << kFractionBits;
}

void narrow(const int16_t* __restrict values, int64_t count, uint8_t* __restrict levels) {
  constexpr int kHalf = 1 << (kFractionBits - 1);  // Rounding errors stay below it, so nothing overflows.
  for (int64_t i = 0; i < count; ++i) levels[i] = static_cast<int16_t>(values[i] + kHalf) >> kFractionBits;
}

void convolve(const Surface source, const Taps& across, const Taps& down, const Surface out,
              Scratch& scratch) {
  const int64_t count = source.width * kRgb, stride = round_up(count, 32);
  const int64_t reach_x = std::ssize(across) - 1, reach_y = std::ssize(down) - 1;
  const int64_t kept = std::min(2 * reach_y + 1, source.height), margin = round_up(reach_x * kRgb, 32);
  int16_t* const ring = scratch.take<int16_t>(kept * stride);  // Row y is at y % kept.
  int16_t* const middle = scratch.take<int16_t>(count + 2 * margin) + margin;
  int16_t* const sums = scratch.take<int16_t>(count);
  std::vector<const int16_t*> rows, columns;  // With their reflections before and after.
  for (int64_t y = -reach_y; y < source.height + reach_y; ++y) {
    rows.push_back(ring + padded_position(y, source.height, Padding::kReflect) % kept * stride);
  }
  std::vector<std::pair<int16_t*, const int16_t*>> reflections;  // Which pixel is a copy of which.
  for (int64_t k = -reach_x; k <= reach_x; ++k) {
    columns.push_back(middle + k * kRgb);
    const int64_t x = k < 0 ? k : source.width - 1 + k;
    if (k != 0)
      reflections.emplace_back(middle + x * kRgb,
                               middle + padded_position(x, source.width, Padding::kReflect) * kRgb);
  }
  run_vectorised([&] {
    for (int64_t y = 0, widened = 0; y < source.height; ++y) {
      for (; widened <= std::min(y + reach_y, source.height - 1); ++widened)
        widen(source.row(widened), count, ring + widened % kept * stride);
      weigh(down, &rows[y + reach_y], count, middle);
      for (const auto& [to, from] : reflections) std::memcpy(to, from, kRgb * sizeof *to);
      weigh(across, &columns[reach_x], count, sums);
      narrow(sums, count, out.row(y));
    }
  });
}

constexpr int kBoxPasses = 3;

// A box with partly covered ends, in Pillow's arithmetic: rounding six times makes any other drift from it.
struct Box {
  static constexpr int kBits = 24;

  explicit Box(float sigma) {
    const float variance = sigma * sigma / kBoxPasses;
    const float whole = std::floor((static_cast<float>(std::sqrt(12.0 * variance + 1)) - 1.0) / 2);
    const float part =
        (2 * whole + 1) * (whole * (whole + 1) - 3 * variance) / (6 * (variance - (whole + 1) * (whole + 1)));
    radius = whole + part;
    inner_weight = (1 << kBits) / ((whole + part) * 2 + 1);
    end_weight = ((1 << kBits) - (2 * radius + 1) * inner_weight) / 2;
  }

  // Over the rows input(-radius - 1) to input(radius + 1).
  template <typename Input>
  void average(Input input, int64_t count, uint16_t* __restrict sums, uint8_t* __restrict out) const {
    std::copy_n(input(0), count, sums);
    for (int64_t k = 1; k <= radius; ++k) {
      const uint8_t *before = input(-k), *after = input(k);
      for (int64_t i = 0; i < count; ++i) sums[i] += before[i] + after[i];
    }
    const uint8_t *before = input(-radius - 1), *after = input(radius + 1);
    const uint32_t inner = inner_weight, end = end_weight;
    for (int64_t i = 0; i < count; ++i) {
      out[i] = (sums[i] * inner + (before[i] + after[i]) * end + (1 << (kBits - 1))) >> kBits;
    }
  }

  int64_t radius;
  uint32_t inner_weight, end_weight;
};

void sharpen_row(const uint8_t* above, const uint8_t* row, const uint8_t* below, int64_t count, float factor,
                 uint8_t* __restrict out) {
  const auto column = [=](int64_t i) { return above[i] + row[i] + below[i]; };
  for (int64_t i = kRgb; i < count - kRgb; ++i) {
    const uint16_t sum = column(i - kRgb) + column(i) + column(i + kRgb) + 4 * row[i] + 6;
    const int16_t smooth = sum / 13;
    out[i] = std::clamp(static_cast<int>(smooth + factor * (row[i] - smooth)), 0, 255);
  }
}

}  // namespace

void blur(const Surface& source, double sigma_x, double sigma_y, Size kernel, const Surface& out,
          Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  const Taps across = gaussian_taps(sigma_x, kernel.width), down = gaussian_taps(sigma_y, kernel.height);
  convolve(source, across, down, out, scratch);
}

void box_blur(const Surface& source, float sigma, const Surface& out, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  const Box box(sigma);
  const int64_t count = source.width * kRgb, margin = (box.radius + 1) * kRgb;
  const Surface between = new_surface(source.size(), scratch);
  uint8_t* const line = scratch.take<uint8_t>(count + 2 * margin) + margin;
  uint16_t* const sums = scratch.take<uint16_t>(count);
  run_vectorised([&] {
    for (int64_t y = 0; y < source.height; ++y) {
      for (int pass = 0; pass < kBoxPasses; ++pass) {
        std::memcpy(line, (pass == 0 ? source : between).row(y), count);
        for (int64_t i = 0; i < margin; ++i)
          line[-1 - i] = line[kRgb - 1 - i], line[count + i] = line[count + i - kRgb];
        box.average([=](int64_t k) { return line + k * kRgb; }, count, sums, between.row(y));
      }
    }
    for (int pass = 0; pass < kBoxPasses; ++pass) {
      const Surface from = pass % 2 ? out : between, to = pass % 2 ? between : out;
      for (int64_t y = 0; y < from.height; ++y) {
        box.average([=](int64_t k) { return from.row(std::clamp<int64_t>(y + k, 0, from.height - 1)); },
                    count, sums, to.row(y));
      }
    }
  });
}

void sharpen(const Surface& source, float factor, const Surface& out) {
  const int64_t count = source.width * kRgb;
  run_vectorised([=] {
    for (int64_t y = 0; y < source.height; ++y) {
      std::memcpy(out.row(y), source.row(y), count);
      if (y == 0 || y == source.height - 1) continue;
      sharpen_row(source.row(y - 1), source.row(y), source.row(y + 1), count, factor, out.row(y));
    }
  });
}

}  // namespace tensoryard::image
