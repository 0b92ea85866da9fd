#include "filter.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tensoryard::image {
namespace {

// Up to this factor an output has so few inputs that coarse weights change it by a fraction of a level.
constexpr double kMaxCoarseScale = 4;

// std::floor is a call on CPUs that may lack SSE4.
int64_t rounded_down(double value) {
  const auto whole = static_cast<int64_t>(value);
  return whole - (value < whole);
}

struct Range {
  int64_t begin, end;
};

// Output i reads the inputs range_of(i), whose ends move one way as i grows. weigh(i, first, taps, shares)
// sets shares[k] in proportion to the weight of input first + k.
template <typename RangeOf, typename Weigh>
Filter make_filter(int64_t outputs, bool coarse, RangeOf range_of, Weigh weigh, Scratch& scratch) {
  const Range head = range_of(0), tail = range_of(outputs - 1);
  const int64_t begin = std::min(head.begin, tail.begin), end = std::max(head.end, tail.end);
  int32_t* first = scratch.take<int32_t>(outputs);
  int64_t taps = 1;
  for (int64_t i = 0; i < outputs; ++i) {
    const Range range = range_of(i);
    first[i] = range.begin;
    taps = std::max(taps, range.end - range.begin);
  }

  int16_t* weights = scratch.take<int16_t>(outputs * taps);
  double* shares = scratch.take<double>(taps);
  const int bits = coarse ? kCoarseWeightBits : kWeightBits;
  for (int64_t i = 0; i < outputs; ++i) {
    first[i] = std::min<int64_t>(first[i], end - taps);
    weigh(i, first[i], taps, shares);
    // Rounding the running sum, not each weight, makes the total exact.
    for (int64_t k = 1; k < taps; ++k) shares[k] += shares[k - 1];
    const double unit = (1 << bits) / shares[taps - 1];
    for (int64_t k = 0, given = 0; k < taps; ++k) {
      const auto due = rounded_down(shares[k] * unit + 0.5);
      weights[i * taps + k] = (due - given) << (kWeightBits - bits);
      given = due;
    }
  }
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
  const auto centre_of = [&](int64_t i) {  // Input j of the box has its centre at j + 0.5.
    return (axis.window_start + (axis.reversed ? axis.window_length - 1 - i : i) + 0.5) * scale;
  };
  const auto range_of = [&](int64_t i) {
    const double centre = centre_of(i);
    const int64_t begin = centre - radius + 0.5, end = centre + radius + 0.5;
    if (!axis.scaled()) return Range{axis.box_start + end - 2, axis.box_start + end - 1};
    return Range{axis.box_start + std::max<int64_t>(begin, 0),
                 axis.box_start + std::min(end, axis.box_length)};
  };
  const auto weigh = [&](int64_t i, int64_t first, int64_t taps, double* shares) {
    const double offset = first - axis.box_start + 0.5 - centre_of(i);
    for (int64_t k = 0; k < taps; ++k) shares[k] = kShape(std::abs(offset + k), unit);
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
    const int64_t first = position_of(i);
    return Range{first, std::min(first + 2, length)};
  };
  const auto weigh = [&](int64_t i, int64_t first, int64_t taps, double* shares) {
    for (int64_t k = 0; k < taps; ++k) shares[k] = triangle(std::abs(first + k - position_of(i)), 1);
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
  const int64_t last = (full_length - 1) / 2;
  const auto range_of = [&](int64_t i) {
    const int64_t low = full.first[i], high = low + full.taps - 1;
    return Range{std::max<int64_t>(low - 1, 0) / 2, std::min((high + 1) / 2, last) + 1};
  };
  const auto weigh = [&](int64_t i, int64_t first, int64_t taps, double* shares) {
    std::fill_n(shares, taps, 0.0);
    for (int64_t k = 0; k < full.taps; ++k) {
      const int64_t x = full.first[i] + k, weight = full.weights[i * full.taps + k];
      shares[x / 2 - first] += 3 * weight;
      shares[next_nearest(x, full_length) - first] += weight;
    }
  };
  return make_filter(full.outputs, full.coarse, range_of, weigh, scratch);
}

}  // namespace tensoryard::image
