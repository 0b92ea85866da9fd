#include "filter.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "kernels/vectorised.h"

namespace tensoryard::image {
namespace {

// Up to this factor an output has so few inputs that coarse weights change it by a fraction of a level.
constexpr double kMaxCoarseScale = 4;

struct Range {
  int32_t begin, end;
};

// The shares of a few neighbouring outputs, which vectors compute side by side.
struct Shares {
  static constexpr int32_t kMostOutputs = 64;

  int32_t start, count;  // Of the outputs.
  int64_t taps;
  const int32_t* first;
  double* values;

  // Element i is in proportion to the weight of input first[i] + k for output start + i.
  double* of_tap(int64_t k) const { return values + k * count; }
};

// Rounding the running sum, not each weight, makes the total exact.
void round_shares(const Shares shares, int bits, int16_t* __restrict weights) {
  const int32_t count = shares.count;
  for (int64_t k = 1; k < shares.taps; ++k) {
    double *const sums = shares.of_tap(k), *const before = shares.of_tap(k - 1);
    for (int32_t i = 0; i < count; ++i) sums[i] += before[i];
  }
  double units[Shares::kMostOutputs];
  int32_t given[Shares::kMostOutputs] = {}, tap[Shares::kMostOutputs];
  for (int32_t i = 0; i < count; ++i) units[i] = (1 << bits) / shares.of_tap(shares.taps - 1)[i];
  for (int64_t k = 0; k < shares.taps; ++k) {
    for (int32_t i = 0; i < count; ++i) {
      const int32_t due = std::floor(shares.of_tap(k)[i] * units[i] + 0.5);
      tap[i] = (due - given[i]) << (kWeightBits - bits);
      given[i] = due;
    }
#pragma GCC unroll 4
    for (int32_t i = 0; i < count; ++i) weights[i * shares.taps + k] = tap[i];
  }
}

// Output i reads the inputs range_of(i), whose ends move one way as i grows. weigh(shares) sets their values.
template <typename RangeOf, typename Weigh>
Filter make_filter(int32_t outputs, bool coarse, RangeOf range_of, Weigh weigh, Scratch& scratch) {
  const Range head = range_of(0), tail = range_of(outputs - 1);
  const int32_t begin = std::min(head.begin, tail.begin), end = std::max(head.end, tail.end);
  int32_t* const first = scratch.take<int32_t>(outputs);
  int32_t taps = 1;
  run_vectorised([=, &taps] {
    int32_t* __restrict const begins = first;
    int32_t longest = 1;
    for (int32_t i = 0, count = outputs; i < count; ++i) {
      const Range range = range_of(i);
      begins[i] = range.begin;
      longest = std::max(longest, range.end - range.begin);
    }
    for (int32_t i = 0, count = outputs, last = end - longest; i < count; ++i)
      begins[i] = std::min(begins[i], last);
    taps = longest;
  });

  int16_t* const weights = scratch.take<int16_t>(int64_t{outputs} * taps);
  const Scratch::Loan loan(scratch);
  // Long filters take fewer outputs at a time, so that their shares stay in the cache.
  const int32_t at_once = std::clamp(4096 / taps, 1, Shares::kMostOutputs);
  double* const values = scratch.take<double>(int64_t{at_once} * taps);
  run_vectorised([=] {
    for (int32_t start = 0; start < outputs; start += at_once) {
      const Shares shares{start, std::min(at_once, outputs - start), taps, first + start, values};
      weigh(shares);
      round_shares(shares, coarse ? kCoarseWeightBits : kWeightBits, weights + int64_t{start} * taps);
    }
  });
  return {outputs, taps, begin, end, first, weights, coarse};
}

// The shapes of the filters, at a distance from their centre where the inputs are `unit` apart.
double triangle(double distance, double unit) { return std::max(unit - distance, 0.0); }

double cubic(double distance, double unit) {
  const double x = distance * (1 / unit);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

double lanczos(double distance, double unit) {
  const double angle = distance / unit * (std::numbers::pi / 3);
  if (angle >= std::numbers::pi) return 0;
  if (angle < 1e-9) return 1;
  const double sine = std::sin(angle);  // That of three times the angle follows from it.
  return sine * sine * (3 - 4 * sine * sine) / (3 * angle * angle);
}

template <double (*kShape)(double, double), int kLobes>
Filter shaped_filter(const Axis& axis, Scratch& scratch) {
  const double scale = static_cast<double>(axis.box_length) / axis.resized;
  const double unit = std::max(scale, 1.0), radius = kLobes * unit;
  const int32_t box_start = axis.box_start, box_length = axis.box_length;
  const int32_t first_output = axis.window_start + (axis.reversed ? axis.window_length - 1 : 0);
  const int32_t direction = axis.reversed ? -1 : 1;
  const auto centre_of = [=](int32_t i) {  // Input j of the box has its centre at j + 0.5.
    return (first_output + direction * i + 0.5) * scale;
  };
  const double reach = axis.scaled() ? radius : 0.5;  // Unscaled, the neighbours weigh nothing.
  const auto range_of = [=](int32_t i) {
    const double centre = centre_of(i), begin = centre - reach + 0.5, end = centre + reach + 0.5;
    return Range{box_start + static_cast<int32_t>(std::max(begin, 0.0)),
                 box_start + static_cast<int32_t>(std::min<double>(end, box_length))};
  };
  const auto weigh = [=](const Shares shares) {
    double offsets[Shares::kMostOutputs];
    for (int32_t i = 0; i < shares.count; ++i)
      offsets[i] = shares.first[i] - box_start + 0.5 - centre_of(shares.start + i);
    for (int64_t k = 0; k < shares.taps; ++k) {
      double* __restrict const values = shares.of_tap(k);
      for (int32_t i = 0; i < shares.count; ++i) values[i] = kShape(std::abs(offsets[i] + k), unit);
    }
  };
  return make_filter(axis.window_length, kLobes == 1 && scale <= kMaxCoarseScale, range_of, weigh, scratch);
}

}  // namespace

Filter resize_filter(const Axis& axis, Interpolation interpolation, Scratch& scratch) {
  if (!axis.scaled() || interpolation == Interpolation::kBilinear)
    return shaped_filter<triangle, 1>(axis, scratch);
  if (interpolation == Interpolation::kBicubic) return shaped_filter<cubic, 2>(axis, scratch);
  return shaped_filter<lanczos, 3>(axis, scratch);
}

Filter sampling_filter(int64_t start, int64_t step, int64_t outputs, int64_t length, Scratch& scratch) {
  const auto position_of = [&](int64_t i) {
    return std::clamp((start + i * step) * 0x1p-32 - 0.5, 0.0, length - 1.0);
  };
  const auto range_of = [&](int64_t i) {
    const int32_t first = position_of(i);
    return Range{first, std::min<int32_t>(first + 2, length)};
  };
  const auto weigh = [&](const Shares shares) {
    for (int32_t i = 0; i < shares.count; ++i) {
      for (int64_t k = 0; k < shares.taps; ++k)
        shares.of_tap(k)[i] = triangle(std::abs(shares.first[i] + k - position_of(shares.start + i)), 1);
    }
  };
  return make_filter(outputs, true, range_of, weigh, scratch);
}

ExactFilter exact_filter(int64_t length, int64_t resized, Interpolation interpolation, Scratch& scratch) {
  if (length == resized) interpolation = Interpolation::kBilinear;
  const int lobes = static_cast<int>(interpolation);
  const auto shape = lobes == 1 ? triangle : lobes == 2 ? cubic : lanczos;
  const double scale = static_cast<double>(length) / resized, unit = std::max(scale, 1.0);
  const int64_t taps = std::min<int64_t>(2 * lobes * unit + 2, length);
  const ExactFilter filter{resized, taps, scratch.take<int32_t>(resized), scratch.take<int32_t>(resized),
                           scratch.take<double>(resized * taps)};
  for (int64_t i = 0; i < resized; ++i) {
    const double centre = (i + 0.5) * scale;
    const auto weight_of = [&](int64_t input) { return shape(std::abs(input + 0.5 - centre), unit); };
    int64_t begin = std::max<int64_t>(centre - lobes * unit + 0.5, 0);
    int64_t end = std::min<int64_t>(centre + lobes * unit + 0.5, length);
    while (weight_of(begin) == 0) ++begin;
    while (weight_of(end - 1) == 0) --end;
    double *const weights = filter.weights + i * taps, total = 0;
    for (int64_t k = 0; k < end - begin; ++k) total += weights[k] = weight_of(begin + k);
    for (int64_t k = 0; k < end - begin; ++k) weights[k] /= total;
    filter.first[i] = begin, filter.counts[i] = end - begin;
  }
  return filter;
}

Filter fold_upsampling(const Filter& full, int64_t full_length, Scratch& scratch) {
  const int32_t last = (full_length - 1) / 2;
  const auto range_of = [=](int32_t i) {
    const int32_t low = full.first[i], high = low + full.taps - 1;
    return Range{std::max(low - 1, 0) / 2, std::min((high + 1) / 2, last) + 1};
  };
  const auto weigh = [=](const Shares shares) {
    std::fill_n(shares.values, shares.taps * shares.count, 0.0);
    for (int64_t k = 0; k < full.taps; ++k) {
      for (int64_t i = 0, output = shares.start; i < shares.count; ++i, ++output) {
        const int64_t x = full.first[output] + k, weight = full.weights[output * full.taps + k];
        shares.of_tap(x / 2 - shares.first[i])[i] += 3 * weight;
        shares.of_tap(next_nearest(x, full_length) - shares.first[i])[i] += weight;
      }
    }
  };
  return make_filter(full.outputs, full.coarse, range_of, weigh, scratch);
}

}  // namespace tensoryard::image
