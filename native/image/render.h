// The entry points of the image code. They throw std::invalid_argument for bad input.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "picture.h"
#include "scratch.h"

namespace tensoryard::image {

// Checks a whole JPEG and returns its seek index, which may be empty. Nothing if only Pillow decodes it.
std::optional<std::vector<uint8_t>> scan_jpeg(Bytes file, Scratch& scratch);

// Runs all the jobs of one image, which is decoded once. Addresses are trusted. Numbers, and the stored
// bytes, are not.
void render(const Source& source, std::span<const Job> jobs, Scratch& scratch);

// The same for a mask: a PNG of numbers, or raw ones. Raw and written numbers have `item_size` bytes.
void render_mask(const Source& source, std::span<const Job> jobs, int64_t item_size, Scratch& scratch);

}  // namespace tensoryard::image
