#include "patches.h"

#include <algorithm>

#include "checks.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kMostSide = 1 << 10;

void write_patch(const uint8_t* corner, int64_t stride, const PatchLayout& layout, const float* table,
                 float* __restrict out) {
  const int64_t side = layout.patch, area = side * side;
  const int64_t step = layout.channels_first ? 1 : kRgb,
                channel_step = layout.channels_first ? layout.frames * area : 1;
  for (int64_t y = 0; y < side; ++y) {
    const uint8_t* const row = corner + y * stride;
    for (int64_t x = 0; x < side; ++x) {
      for (int c = 0; c < kRgb; ++c)
        out[(y * side + x) * step + c * channel_step] = table[c * 256 + row[x * kRgb + c]];
    }
  }
  for (int c = 0; c < kRgb; ++c) {
    float* const channel = out + c * channel_step;
    for (int64_t frame = 1; frame < layout.frames; ++frame)
      std::copy_n(channel, area, channel + frame * area);
  }
}

}  // namespace

void write_patches(const uint8_t* pixels, Size size, const PatchLayout& layout, const float* table,
                   std::span<float> out, int64_t first) {
  const auto [patch, merge, frames, channels_first] = layout;
  require(std::min({patch, merge, frames}) >= 1 && std::max({patch, merge, frames}) <= kMostSide,
          "a patch, its block and its frames are not between 1 and 1,024");
  require(channels_first || frames == 1, "only patches with their channels first have frames");
  const int64_t block = patch * merge, row_size = kRgb * frames * patch * patch, stride = size.width * kRgb;
  require(size.width % block == 0 && size.height % block == 0, "the image is not of whole blocks of patches");
  require(first >= 0 && first <= std::ssize(out) / row_size - size.width / patch * (size.height / patch),
          "the patches do not fit the output");
  float* row = out.data() + first * row_size;
  for (int64_t top = 0; top < size.height; top += block) {
    for (int64_t left = 0; left < size.width; left += block) {
      for (int64_t k = 0; k < merge * merge; ++k, row += row_size) {
        const int64_t y = top + k / merge * patch, x = left + k % merge * patch;
        write_patch(pixels + y * stride + x * kRgb, stride, layout, table, row);
      }
    }
  }
}

}  // namespace tensoryard::image
