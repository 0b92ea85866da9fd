// Smooth resizes and warps of one plane of float or double.
#pragma once

#include <algorithm>

#include "filter.h"
#include "kernels.h"
#include "nearest.h"

namespace tensoryard::image {

template <typename Real>
void resize_plane(const Real* source, int64_t width, const ExactFilter across, const ExactFilter down,
                  Real* out, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  Real* const sums = scratch.take<Real>(width);
  Real* const weights = scratch.take<Real>(across.outputs * across.taps);
  for (int64_t x = 0; x < across.outputs; ++x)
    std::copy_n(across.weights + x * across.taps, across.counts[x], weights + x * across.taps);
  run_vectorised([=] {
    for (int64_t y = 0; y < down.outputs; ++y) {
      std::fill_n(sums, width, Real{0});
      for (int64_t k = 0; k < down.counts[y]; ++k) {
        const Real* const row = source + (down.first[y] + k) * width;
        const Real weight = down.weights[y * down.taps + k];
        for (int64_t x = 0; x < width; ++x) sums[x] += weight * row[x];
      }
      for (int64_t x = 0; x < across.outputs; ++x) {
        Real sum = 0;
        for (int64_t k = 0; k < across.counts[x]; ++k)
          sum += weights[x * across.taps + k] * sums[across.first[x] + k];
        out[y * across.outputs + x] = sum;
      }
    }
  });
}

constexpr int kPlanePositionBits = 32;

// The inputs around a position on one axis, with the weights of Pillow's warps. Edges are repeated.
template <typename Real, int kCount>
struct WarpTaps {
  WarpTaps(int64_t position, int64_t length) {
    position -= int64_t{1} << (kPlanePositionBits - 1);
    const Real t = static_cast<uint32_t>(position) * Real{0x1p-32};
    if constexpr (kCount == 2) {
      weights[0] = 1 - t, weights[1] = t;
    } else {
      weights[0] = -t * (1 - t) * (1 - t), weights[2] = t * (1 + t - t * t), weights[3] = t * t * (t - 1);
      weights[1] = 1 - weights[0] - weights[2] - weights[3];
    }
    // On a pixel's centre the neighbours are not read at all, since they may be NaN.
    for (int k = 0; k < kCount; ++k) {
      const int64_t offset = t == 0 ? 0 : k - (kCount / 2 - 1);
      inputs[k] = std::clamp<int64_t>((position >> kPlanePositionBits) + offset, 0, length - 1);
    }
  }

  Real weights[kCount];
  int64_t inputs[kCount];
};

// A pixel whose centre falls outside the source gets `fill`. kCount is 2 for bilinear, and 4 for bicubic.
template <int kCount, typename Real>
void warp_plane(const Real* source, Size size, const Step& step, Real fill, Real* out) {
  const uint64_t right = size.width << kPlanePositionBits, bottom = size.height << kPlanePositionBits;
  const auto sample_at = [&](uint64_t x, uint64_t y) {
    if (x >= right || y >= bottom) return fill;
    const WarpTaps<Real, kCount> across(x, size.width), down(y, size.height);
    Real sum = 0;
    for (int j = 0; j < kCount; ++j) {
      Real along_row = 0;
      for (int k = 0; k < kCount; ++k)
        along_row += across.weights[k] * source[down.inputs[j] * size.width + across.inputs[k]];
      sum += down.weights[j] * along_row;
    }
    return sum;
  };
  with_walk(step, kPlanePositionBits, [&](const auto& walk) {
    for (int64_t row = 0; row < step.rect.height; ++row)
      walk.along(row, step.rect.width, [&](int64_t x, int64_t y) { *out++ = sample_at(x, y); });
  });
}

}  // namespace tensoryard::image
