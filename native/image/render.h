// The two entry points of the image code. Both throw std::invalid_argument for bad input.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "canvas.h"
#include "picture.h"
#include "scratch.h"

namespace tensoryard::image {

// Checks a whole JPEG and returns its seek index, which may be empty. Nothing if only Pillow decodes it.
std::optional<std::vector<uint8_t>> scan_jpeg(Bytes file, Scratch& scratch);

// The job's addresses are trusted. Its numbers, and the bytes that it points to, are not.
void render(const Job& job, std::span<const Edit> edits, const Lookup& lookup, Scratch& scratch);

}  // namespace tensoryard::image
