// An image as the rows of patches that vision transformers take.
#pragma once

#include "picture.h"

namespace tensoryard::image {

struct PatchLayout {
  int64_t patch;        // Its side.
  int64_t merge;        // Patches are listed block by block, and a block has this many to a side.
  int64_t frames;       // How often each channel of a patch is repeated.
  bool channels_first;  // A row is (channel, frame, y, x), or else (y, x, channel).
};

// Writes table[channel][level] for all of `pixels`, from row `first` of `out` on. Throws
// std::invalid_argument if the layout, the size and `out` do not fit each other.
void write_patches(const uint8_t* pixels, Size size, const PatchLayout& layout, const float* table,
                   std::span<float> out, int64_t first);

}  // namespace tensoryard::image
