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

// What the header of a JPEG or a PNG says, or 0 x 0. Nothing else in the file is checked.
Size size_of_file(Bytes file);

// Runs all the jobs of one image, which is decoded once. Addresses are trusted. Numbers, and the stored
// bytes, are not.
void render(const Source& source, std::span<const Job> jobs, Scratch& scratch);

// The same for raw, upright pixels that may be written over, and that kPlaneSlack follows.
void render_spare(const Source& source, const Job& job, Scratch& scratch);

struct TileError : std::invalid_argument {
  TileError(size_t tile, const char* cause) : std::invalid_argument(cause), tile(tile) {}
  size_t tile;
};

// Runs a job on the image that the tiles make together. The objects of instance masks follow each other.
void render_mosaic(std::span<const Tile> tiles, const Job& job, Scratch& scratch);

}  // namespace tensoryard::image
