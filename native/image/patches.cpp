#include "patches.h"

#include <algorithm>
#include <vector>

#include "checks.h"
#include "streaming.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kMostSide = 1 << 10;

void write_channels_first(const uint8_t* corner, int64_t stride, int64_t side, int64_t frames,
                          const float* table, float* __restrict red) {
  const int64_t area = side * side;
  float* __restrict const green = red + frames * area;
  float* __restrict const blue = green + frames * area;
  for (int64_t y = 0, i = 0; y < side; ++y) {
    const uint8_t* pixel = corner + y * stride;
    for (int64_t x = 0; x < side; ++x, ++i, pixel += kRgb)
      red[i] = table[pixel[0]], green[i] = table[256 + pixel[1]], blue[i] = table[512 + pixel[2]];
  }
  for (float* const channel : {red, green, blue}) {
    for (int64_t frame = 1; frame < frames; ++frame) std::copy_n(channel, area, channel + frame * area);
  }
}

void write_channels_last(const uint8_t* corner, int64_t stride, int64_t side, const float* table,
                         float* __restrict out) {
  for (int64_t y = 0; y < side; ++y) {
    const uint8_t* pixel = corner + y * stride;
    for (int64_t x = 0; x < side; ++x, pixel += kRgb, out += kRgb)
      out[0] = table[pixel[0]], out[1] = table[256 + pixel[1]], out[2] = table[512 + pixel[2]];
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
  if (size.width == 0 || size.height == 0) return;
  // A block is put together in the cache, since scattered stores would each wait for memory.
  std::vector<float> rows(merge * merge * row_size);
  const StreamingCopier copier;
  float* to = out.data() + first * row_size;
  for (int64_t top = 0; top < size.height; top += block) {
    for (int64_t left = 0; left < size.width; left += block, to += rows.size()) {
      for (int64_t k = 0; k < merge * merge; ++k) {
        const int64_t y = top + k / merge * patch, x = left + k % merge * patch;
        const uint8_t* const corner = pixels + y * stride + x * kRgb;
        if (channels_first) {
          write_channels_first(corner, stride, patch, frames, table, &rows[k * row_size]);
        } else {
          write_channels_last(corner, stride, patch, table, &rows[k * row_size]);
        }
      }
      copier.copy(reinterpret_cast<uint8_t*>(to), reinterpret_cast<const uint8_t*>(rows.data()),
                  rows.size() * sizeof(float));
    }
  }
}

}  // namespace tensoryard::image
