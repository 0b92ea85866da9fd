#include "nearest.h"

#include <cmath>
#include <numeric>

#include "checks.h"

namespace tensoryard::image {
namespace {

using Indices = std::vector<int32_t>;

void crop(Indices& indices, int64_t start, int64_t length, Padding padding) {
  Indices cropped(length);
  for (int64_t i = 0; i < length; ++i) {
    const int64_t position = padded_position(start + i, std::ssize(indices), padding);
    cropped[i] = position == kOutside ? kOutside : indices[position];
  }
  indices.swap(cropped);
}

// Position i shows offset + (i + 0.5) * scale. Adding up, as Pillow does, breaks ties in the same way.
void stretch(Indices& indices, int64_t length, double scale, double offset) {
  Indices stretched(length);
  double position = offset + scale * 0.5;
  for (int32_t& index : stretched) {
    index = position >= 0 && position < indices.size() ? indices[static_cast<int64_t>(position)] : kOutside;
    position += scale;
  }
  indices.swap(stretched);
}

}  // namespace

int64_t padded_position(int64_t position, int64_t length, Padding padding) {
  if (position >= 0 && position < length) return position;
  if (padding == Padding::kConstant) return kOutside;
  if (padding == Padding::kEdge || length == 1) return std::clamp<int64_t>(position, 0, length - 1);
  const int64_t repeated = padding == Padding::kSymmetric;  // Whether the edge is shown twice.
  const int64_t period = 2 * (length - 1 + repeated), phase = (position % period + period) % period;
  return phase < length ? phase : period - repeated - phase;
}

Selection::Selection(Size source) : columns_(source.width), rows_(source.height) {
  std::iota(columns_.begin(), columns_.end(), 0);
  std::iota(rows_.begin(), rows_.end(), 0);
}

bool Selection::can_fold(const Step& step) {
  return step.kind == StepKind::kWarp ? step.keeps_axes_apart() : step.moves_pixels();
}

void Selection::fold(const Step& step) {
  if (step.kind == StepKind::kMirror) return void(std::ranges::reverse(columns_));
  if (step.kind == StepKind::kUpsideDown) return void(std::ranges::reverse(rows_));
  const auto [left, top, width, height] = step.rect;
  check_pixel_count({std::max(width, height), 1});
  if (step.kind == StepKind::kResize) {
    stretch(columns_, width, static_cast<double>(columns_.size()) / width, 0);
    stretch(rows_, height, static_cast<double>(rows_.size()) / height, 0);
  } else if (step.kind == StepKind::kWarp) {
    stretch(columns_, width, step.values[0], step.values[2]);
    stretch(rows_, height, step.values[4], step.values[5]);
  } else {
    const Padding padding = step.kind == StepKind::kPad ? Padding{step.mode} : Padding::kConstant;
    crop(columns_, left, width, padding);
    crop(rows_, top, height, padding);
  }
}

}  // namespace tensoryard::image
