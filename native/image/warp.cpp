// Each pixel is a weighted sum of 4 x 4 pixels, with weights from a table. The source is first copied with
// its edges repeated, so that no sum needs to look out for them.
#include "warp.h"

#include <algorithm>
#include <cstring>

#include "canvas.h"
#include "kernels/table.h"
#include "kernels/vectorised.h"
#include "resize.h"
#include "warp_rows.h"

namespace tensoryard::image {
namespace {

using namespace warping;

struct Sum {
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
  kernels().resize(source.picture(), filters, filters,
                   out.part({columns.first, rows.first, columns.count, rows.count}), scratch);
}

void sum_taps(const uint8_t* first, int64_t distance, const Weights weights, int64_t count,
              uint8_t* __restrict out) {
  for (int64_t i = 0; i < count; ++i) {
    int32_t sum = 0;
    for (int k = 0; k < kTaps; ++k) sum += weights[k] * int16_t{first[i + k * distance]};
    out[i] = std::clamp<int16_t>(sum >> kTapBits, 0, 255);
  }
}

// Whether each row is a row of the source, moved along one axis or by whole pixels along the other.
bool only_slides_rows(const Step& step) {
  if (step.is_perspective()) return false;
  const AffineWalk walk(step, kPositionBits);
  const auto is_whole = [](uint64_t first, uint32_t step_fraction) {
    return step_fraction == 0 && (first + kToFirstTap) >> kPhaseShift << (64 - kPhaseBits) == 0;
  };
  return walk.x_across == 1ll << kPositionBits && walk.y_across == 0 &&
         (is_whole(walk.first_x, walk.x_down) || is_whole(walk.first_y, walk.y_down));
}

// Then all pixels of a row have the same four taps, which gives the general sum's bytes far faster.
void slide_rows(const Surface& wider, const Step& step, const Surface& out) {
  const AffineWalk walk(step, kPositionBits);
  const int64_t width = wider.width - 2 * kMargin, height = wider.height - 2 * kMargin;
  fill(out, colour_of(step));
  for (int64_t line = 0; line < out.height; ++line) {
    const int64_t x = walk.first_x + line * walk.x_down, y = walk.first_y + line * walk.y_down;
    const int64_t column = x >> kPositionBits, row = y >> kPositionBits;
    const int64_t begin = std::max<int64_t>(-column, 0), end = std::min(width - column, out.width);
    if (row < 0 || row >= height || begin >= end) continue;
    const uint64_t left = (x + (begin << kPositionBits) + kToFirstTap) >> kPhaseShift;
    const uint64_t top = (y + kToFirstTap) >> kPhaseShift;
    const uint8_t* const corner = wider.row(top >> kPhaseBits) + (left >> kPhaseBits) * kRgb;
    // At a whole position only the second tap counts.
    const bool across = top % (1 << kPhaseBits) == 0;
    const Weights weights = table_for(step)[(across ? left : top) % (1 << kPhaseBits)];
    const uint8_t* const first = corner + (across ? wider.stride : kRgb);
    const int64_t distance = across ? kRgb : wider.stride, count = (end - begin) * kRgb;
    uint8_t* const levels = out.row(line) + begin * kRgb;
    run_vectorised([=] { sum_taps(first, distance, weights, count, levels); });
  }
}

}  // namespace

void warp(const Surface& source, const Step& step, const Surface& out, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  if (step.keeps_axes_apart() && Interpolation{step.mode} == Interpolation::kBilinear)
    return scale_and_shift(source, step, out, scratch);
  const Surface wider = with_margins(source, scratch);
  only_slides_rows(step) ? slide_rows(wider, step, out) : kernels().warp_rows(wider, step, out, scratch);
}

void warp_rows_portable(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch) {
  uint8_t* const row = scratch.take<uint8_t>(out.width * kRgb + 1);
  with_walk(step, kPositionBits, [&](const auto& walk) { sum_rows<Sum>(wider, step, walk, out, row); });
}

}  // namespace tensoryard::image
