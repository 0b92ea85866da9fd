#include "checks.h"

#include <algorithm>
#include <cmath>
#include <string>

namespace tensoryard::image {
namespace {

constexpr int64_t kMaxSide = 1 << 30;    // Coordinates fit 32 bits, and byte counts 64.
constexpr int64_t kMaxPixels = 1 << 27;  // As in Python.
constexpr double kMaxAmount = 1e6;       // Edited levels fit 32 bits before they are clamped.

template <typename Number>
bool within(Number value, std::type_identity_t<Number> low, std::type_identity_t<Number> high) {
  return low <= value && value <= high;
}

void check_size(Size size) {
  require(within(size.width, 1, kMaxSide) && within(size.height, 1, kMaxSide),
          "a size is not between 1 and 2^30");
}

bool is_inside(const Rect& rect, Size size) {
  return within(rect.left, 0, size.width) && within(rect.width, 0, size.width - rect.left) &&
         within(rect.top, 0, size.height) && within(rect.height, 0, size.height - rect.top);
}

// Returns the size of the image after the step.
Size check_step(const Step& step, Size size) {
  const Rect& rect = step.rect;
  switch (step.kind) {
    case StepKind::kSkip:
    case StepKind::kMirror:
      return size;
    case StepKind::kCrop:
      require(is_inside(rect, size) && !rect.empty(), "the crop is empty or outside the image");
      return rect.size();
    case StepKind::kPad:
      require(within(rect.left, -kMaxSide, kMaxSide) && within(rect.top, -kMaxSide, kMaxSide),
              "the padding is over 2^30");
      check_size(rect.size());
      return rect.size();
    case StepKind::kResize:
      check_size(rect.size());
      return rect.size();
    case StepKind::kErase:
      require(is_inside(rect, size), "the erased rectangle is outside the image");
      return size;
    case StepKind::kEdit:
      require(within(Edit{step.mode}, Edit::kNone, Edit::kHue), "an edit is of an unknown kind");
      require(std::abs(step.values[0]) <= kMaxAmount, "an edit's amount is not between -1e6 and 1e6");
      return size;
  }
  throw std::invalid_argument("a step is of an unknown kind");
}

}  // namespace

void check_source(const Source& source, int64_t pixel_bytes) {
  check_size(source.stored());
  require(within(source.orientation, 1, 8), "the orientation is not between 1 and 8");
  require(source.data_size >= 0 && source.index_size >= 0, "a length is negative");
  if (source.encoding == Encoding::kJpeg) {
    require(std::max(source.width, source.height) <= UINT16_MAX, "no JPEG has a side that long");
  } else {
    require(source.encoding == Encoding::kRaw, "the encoding is neither raw nor JPEG");
    require(
        source.data_size % pixel_bytes == 0 && source.data_size / pixel_bytes == source.width * source.height,
        "the raw pixels do not match the size");
  }
}

void check_job(const Job& job, Size upright) {
  Size size = upright;
  for (const Step& step : job.steps) size = check_step(step, size);
  require(size == job.target.size, "the steps do not end at the size of the output");
}

void check_pixel_count(Size size) {
  if (size.width * size.height <= kMaxPixels) return;
  throw std::invalid_argument("the image would be " + std::to_string(size.width) + " x " +
                              std::to_string(size.height) + ", over 134,217,728 pixels");
}

}  // namespace tensoryard::image
