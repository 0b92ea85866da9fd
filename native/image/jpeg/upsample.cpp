#include "upsample.h"

#include <algorithm>

#include "../filter.h"
#include "kernels/vectorised.h"

namespace tensoryard::image::jpeg {

// On each halved axis a sample is 3/4 of the nearest stored one and 1/4 of the next nearest. Even and odd
// columns round differently, so that the errors cancel.
Picture upsample_chroma(const Picture& picture, Size size, const Rect& region, Scratch& scratch) {
  const bool half_height = picture.half_height;
  const int even_rounding = half_height ? 8 : 4, odd_rounding = half_height ? 7 : 8;
  const int64_t right = region.left + region.width - 1, first = region.left / 2,
                pairs = right / 2 + 1 - first;
  const int64_t before = std::min(first, next_nearest(region.left, size.width));
  const int64_t after = std::max(right / 2, next_nearest(right, size.width));
  uint16_t* const sums =
      scratch.take<uint16_t>(pairs + 2);  // Of the vertical step, for columns first - 1 on.

  Picture full{picture.layout, {picture.planes[0]}};
  for (int p = 1; p < picture.plane_count(); ++p) {
    uint8_t* const samples = scratch.take<uint8_t>(2 * pairs * region.height + kPlaneSlack);
    full.planes[p] = {samples, 2 * first, region.top, 2 * pairs};
    for (int64_t y = region.top; y < region.top + region.height; ++y) {
      const uint8_t* near = picture.planes[p].at(first, half_height ? y / 2 : y);
      const uint8_t* far = picture.planes[p].at(first, half_height ? next_nearest(y, size.height) : y);
      uint8_t* out = samples + (y - region.top) * 2 * pairs;
      run_vectorised([=] {
        const auto sum = [=](int64_t i) { return 3 * near[i] + far[i]; };
        sums[0] = sum(before - first);
        for (int64_t i = 0; i < pairs; ++i) sums[i + 1] = sum(i);
        sums[pairs + 1] = sum(after - first);
        for (int64_t i = 0; i < pairs; ++i) {
          out[2 * i] = static_cast<uint16_t>(3 * sums[i + 1] + sums[i] + even_rounding) / 16;
          out[2 * i + 1] = static_cast<uint16_t>(3 * sums[i + 1] + sums[i + 2] + odd_rounding) / 16;
        }
      });
    }
  }
  return full;
}

}  // namespace tensoryard::image::jpeg
