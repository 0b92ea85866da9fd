#include "resize.h"

#include <algorithm>

#include "kernels.h"

namespace tensoryard::image {
namespace {

constexpr int kHalfWeight = 1 << (kWeightBits - 1);

uint8_t level_of(int32_t sum) { return std::clamp(sum >> kWeightBits, 0, 255); }

// Output row y of the vertical pass, for `size` bytes from column `left` on.
void filter_vertically(const Plane& plane, int64_t left, int64_t size, const Filter& filter, int64_t y,
                       int32_t* __restrict sums, uint8_t* __restrict out) {
  std::fill_n(sums, size, kHalfWeight);
  for (int64_t k = 0; k < filter.taps; ++k) {
    const uint8_t* row = plane.at(left, filter.first[y] + k);
    const int16_t weight = filter.weights[y * filter.taps + k];
    for (int64_t x = 0; x < size; ++x) sums[x] += weight * row[x];
  }
  for (int64_t x = 0; x < size; ++x) out[x] = level_of(sums[x]);
}

// Fills `kChannels` neighbouring channels of a row of three-byte pixels.
template <int kChannels>
void filter_horizontally(const uint8_t* row, const Filter filter, uint8_t* out) {
  for (int64_t x = 0; x < filter.outputs; ++x) {
    const uint8_t* inputs = row + (filter.first[x] - filter.begin) * kChannels;
    int32_t sums[kChannels] = {};
    for (int64_t k = 0; k < filter.taps; ++k) {
      const int weight = filter.weights[x * filter.taps + k];
      for (int c = 0; c < kChannels; ++c) sums[c] += weight * inputs[k * kChannels + c];
    }
    for (int c = 0; c < kChannels; ++c) out[x * kRgb + c] = level_of(sums[c] + kHalfWeight);
  }
}

void convert_to_rgb(Layout layout, uint8_t* pixels, int64_t count) {
  const auto add = [](int luma, int scaled) {
    return std::clamp(luma + ((scaled + (1 << (kColourBits - 1))) >> kColourBits), 0, 255);
  };
  for (uint8_t* pixel = pixels; pixel < pixels + count * kRgb; pixel += kRgb) {
    const bool grey = layout == Layout::kGrey;
    const int luma = pixel[0], cb = grey ? 0 : pixel[1] - 128, cr = grey ? 0 : pixel[2] - 128;
    pixel[0] = add(luma, kCrToRed * cr);
    pixel[1] = add(luma, kCbToGreen * cb + kCrToGreen * cr);
    pixel[2] = add(luma, kCbToBlue * cb);
  }
}

}  // namespace

void resize_portable(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
                     Scratch& scratch) {
  count_run(Kernel::kResizePortable);
  const auto width = [](const Filters& filters) { return filters.horizontal.end - filters.horizontal.begin; };
  const int64_t longest = std::max(width(full), width(chroma)) * picture.planes[0].step;
  int32_t* sums = scratch.take<int32_t>(longest);
  uint8_t* row = scratch.take<uint8_t>(longest);
  const bool rgb = picture.layout == Layout::kInterleavedRgb;
  for (int64_t y = 0; y < out.height; ++y) {
    for (int p = 0; p < picture.plane_count(); ++p) {
      const Plane& plane = picture.planes[p];
      const Filters& filters = p == 0 ? full : chroma;
      const int64_t size = width(filters) * plane.step;
      filter_vertically(plane, filters.horizontal.begin, size, filters.vertical, y, sums, row);
      (rgb ? filter_horizontally<kRgb> : filter_horizontally<1>)(row, filters.horizontal, out.row(y) + p);
    }
    if (!rgb) convert_to_rgb(picture.layout, out.row(y), out.width);
  }
}

void convert_by_resizing(const Picture& picture, const Rect& region, const Surface& out, Scratch& scratch) {
  const Filters same{identity_filter(region.left, region.width, scratch),
                     identity_filter(region.top, region.height, scratch)};
  kernels().resize(picture, same, same, out, scratch);
}

}  // namespace tensoryard::image
