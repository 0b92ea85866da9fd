// The tiles are rendered into a raw image, on which the job then runs as on any other. That image is only the
// part of the mosaic that the job's first step reads, so most of most tiles is never decoded.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "checks.h"
#include "kernels.h"
#include "numbers.h"
#include "render.h"

namespace tensoryard::image {
namespace {

Rect overlap(const Rect& a, const Rect& b) {
  const int64_t left = std::max(a.left, b.left), right = std::min(a.left + a.width, b.left + b.width);
  const int64_t top = std::max(a.top, b.top), bottom = std::min(a.top + a.height, b.top + b.height);
  return {left, top, std::max<int64_t>(right - left, 0), std::max<int64_t>(bottom - top, 0)};
}

// The source pixels of an affine warp, with room for its taps.
Rect reach_of(const Step& warp) {
  constexpr int64_t kMargin = 3;
  const auto span = [&](const double* row) {
    const double across = row[0] * warp.rect.width, down = row[1] * warp.rect.height;
    const int64_t first = std::floor(row[2] + std::min(across, 0.0) + std::min(down, 0.0));
    return std::pair{first - kMargin,
                     static_cast<int64_t>(std::abs(across) + std::abs(down)) + 2 * kMargin + 2};
  };
  const auto [left, width] = span(warp.values);
  const auto [top, height] = span(warp.values + 3);
  return {left, top, width, height};
}

// A warp at the start computes only what the crops after it keep.
std::vector<Step> with_crops_folded(Steps steps) {
  std::vector<Step> folded;
  for (const Step& step : steps) {
    const bool after_warp =
        folded.size() == 1 && folded[0].kind == StepKind::kWarp && !folded[0].is_perspective();
    if (after_warp && (step.kind == StepKind::kCrop || step.kind == StepKind::kPad) &&
        is_inside(step.rect, folded[0].rect.size())) {
      for (double* row : {folded[0].values, folded[0].values + 3})
        row[2] += row[0] * step.rect.left + row[1] * step.rect.top;
      folded[0].rect = {0, 0, step.rect.width, step.rect.height};
    } else {
      folded.push_back(step);
    }
  }
  return folded;
}

// Returns the part of a mosaic that `step` reads, and changes the step to read only that.
Rect narrow(Step& step, Size size) {
  const Rect whole{0, 0, size.width, size.height};
  const bool warps = step.kind == StepKind::kWarp && !step.is_perspective();
  const bool cuts = step.kind == StepKind::kCrop ||
                    (step.kind == StepKind::kPad && Padding{step.mode} == Padding::kConstant);
  const Rect part = warps ? overlap(reach_of(step), whole) : cuts ? overlap(step.rect, whole) : whole;
  if (part.empty()) return whole;
  if (warps) step.values[2] -= part.left, step.values[5] -= part.top;
  if (cuts) step.rect.left -= part.left, step.rect.top -= part.top;
  return part;
}

// Calls work(tile) for each, and says which one failed.
template <typename Work>
void for_each_tile(std::span<const Tile> tiles, Work work) {
  for (const Tile& tile : tiles) {
    try {
      work(tile);
    } catch (const std::invalid_argument& error) {
      throw TileError(&tile - tiles.data(), error.what());
    }
  }
}

Size check_tiles(std::span<const Tile> tiles) {
  for_each_tile(tiles, [&](const Tile& tile) {
    const Source &source = tile.source, &first = tiles[0].source;
    check_source(source);
    require(!tile.steps.empty() && tile.steps.back().kind == StepKind::kPad, "a tile has no place");
    require(check_steps(tile.steps, source.upright()) == tiles[0].steps.back().rect.size(),
            "the tiles are of different mosaics");
    require(source.content == first.content && source.type == first.type &&
                (source.planes == first.planes || source.content == Content::kInstances),
            "the images of a mosaic differ in their channels or dtype");
  });
  return tiles[0].steps.back().rect.size();
}

// Renders `part` of the mosaic that has only this tile.
void render_part(const Tile& tile, const Rect& part, uint8_t* out, Scratch& scratch) {
  std::vector<Step> steps(tile.steps.begin(), tile.steps.end());
  Rect& rect = steps.back().rect;
  rect = {rect.left + part.left, rect.top + part.top, part.width, part.height};
  const int64_t bytes = part.width * part.height * pixel_bytes_of(tile.source);
  const Job job{steps, {reinterpret_cast<int64_t>(out), bytes, part.size()}};
  render(tile.source, {&job, 1}, scratch);
}

// `canvas` is the raw pixels of `region`.
void paste(const Tile& tile, const Rect& region, uint8_t* canvas, Scratch& scratch) {
  const Size size = check_steps(tile.steps.first(tile.steps.size() - 1), tile.source.upright());
  const Rect &place = tile.steps.back().rect,
             part = overlap({-place.left, -place.top, size.width, size.height}, region);
  if (part.empty()) return;
  const bool rgb = tile.source.content == Content::kRgb;
  const int64_t planes = rgb ? 1 : tile.source.planes, item = rgb ? kRgb : item_size_of(tile.source.type);
  uint8_t* row = scratch.take<uint8_t>(planes * part.height * part.width * item);
  render_part(tile, part, row, scratch);
  for (int64_t plane = 0; plane < planes; ++plane) {
    for (int64_t y = part.top - region.top; y < part.top - region.top + part.height;
         ++y, row += part.width * item) {
      std::memcpy(canvas + ((plane * region.height + y) * region.width + part.left - region.left) * item, row,
                  part.width * item);
    }
  }
}

// An object lies in one tile, so the tiles need not meet: each takes the job's steps after its own.
void render_objects(std::span<const Tile> tiles, const Job& job, Size size, Scratch& scratch) {
  int64_t objects = 0;
  for (const Tile& tile : tiles) objects += tile.source.planes;
  check_target(job.target, size, objects);
  Target target{job.target.address, 0, size};
  for_each_tile(tiles, [&](const Tile& tile) {
    std::vector<Step> steps(tile.steps.begin(), tile.steps.end());
    steps.insert(steps.end(), job.steps.begin(), job.steps.end());
    target = {target.address + target.bytes, tile.source.planes * size.width * size.height, size};
    const Job of_tile{steps, target};
    render(tile.source, {&of_tile, 1}, scratch);
  });
}

}  // namespace

void render_mosaic(std::span<const Tile> tiles, const Job& job, Scratch& scratch) {
  count_run(Kernel::kMosaic);
  const Scratch::Loan loan(scratch);
  const Size size = check_tiles(tiles), after = check_steps(job.steps, size);
  const Source& first = tiles[0].source;
  std::vector<Step> steps = with_crops_folded(job.steps);
  if (first.content == Content::kInstances) return render_objects(tiles, {steps, job.target}, after, scratch);

  const Rect region = steps.empty() ? Rect{0, 0, size.width, size.height} : narrow(steps[0], size);
  check_pixel_count(region.size());
  const int64_t bytes = region.width * region.height * pixel_bytes_of(first);
  uint8_t* const canvas = scratch.take<uint8_t>(bytes + kPlaneSlack);
  for_each_tile(tiles, [&](const Tile& tile) {
    const Scratch::Loan for_tile(scratch);
    // The first tile's padding fills the canvas.
    &tile == tiles.data() ? render_part(tile, region, canvas, scratch) : paste(tile, region, canvas, scratch);
  });
  const Source joined{reinterpret_cast<int64_t>(canvas),
                      bytes,
                      0,
                      0,
                      region.height,
                      region.width,
                      1,
                      Encoding::kRaw,
                      first.content,
                      first.planes,
                      first.type};
  render_spare(joined, {steps, job.target, job.lookup, job.statistics}, scratch);
}

}  // namespace tensoryard::image
