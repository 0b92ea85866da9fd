// The entry points of the image code. They throw std::invalid_argument for bad input.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <vector>

#include "picture.h"
#include "scratch.h"

namespace tensoryard::image {

// Checks a whole JPEG and returns its seek index, which may be empty. Nothing if only Pillow decodes it.
std::optional<std::vector<uint8_t>> scan_jpeg(Bytes file, Scratch& scratch);

// Runs all the jobs of one image, which is decoded once. Addresses are trusted. Numbers, and the stored
// bytes, are not.
void render(const Source& source, std::span<const Job> jobs, Scratch& scratch);

struct TileError : std::invalid_argument {
  TileError(size_t tile, const char* cause) : std::invalid_argument(cause), tile(tile) {}
  size_t tile;
};

// Runs a job on the image that the tiles make together. The objects of instance masks follow each other.
void render_mosaic(std::span<const Tile> tiles, const Job& job, Scratch& scratch);

}  // namespace tensoryard::image
