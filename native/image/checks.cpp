#include "checks.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "png_file.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kMaxSide = 1 << 30;    // Coordinates fit 32 bits, and byte counts 64.
constexpr int64_t kMaxPixels = 1 << 27;  // As in Python.
constexpr double kMaxAmount = 1e6;       // Edited levels fit 32 bits before they are clamped.
constexpr int64_t kMaxKernel = 1023;     // A blur's time grows with these two.
constexpr double kMaxBoxSigma = 64;

template <typename Number>
bool within(Number value, std::type_identity_t<Number> low, std::type_identity_t<Number> high) {
  return low <= value && value <= high;
}

void check_size(Size size) {
  require(within(size.width, 1, kMaxSide) && within(size.height, 1, kMaxSide),
          "a size is not between 1 and 2^30");
}

// Keeps the positions of a warp within 64 bits of fixed point.
void check_matrix(const Step& warp) {
  const auto reach = [&](const double* row) {
    return std::abs(row[0]) * (warp.rect.width + 1) + std::abs(row[1]) * (warp.rect.height + 1) +
           std::abs(row[2]);
  };
  require(reach(warp.values) <= kMaxSide && reach(warp.values + 3) <= kMaxSide,
          "a warp reaches more than 2^30 pixels away");
}

// Returns the size of the image after the step.
Size check_step(const Step& step, Size size) {
  const Rect& rect = step.rect;
  switch (step.kind) {
    case StepKind::kSkip:
    case StepKind::kMirror:
    case StepKind::kUpsideDown:
      return size;
    case StepKind::kCrop:
      require(is_inside(rect, size) && !rect.empty(), "the crop is empty or outside the image");
      return rect.size();
    case StepKind::kPad:
      require(within(rect.left, -kMaxSide, kMaxSide) && within(rect.top, -kMaxSide, kMaxSide),
              "the padding is over 2^30");
      require(within(Padding{step.mode}, Padding::kConstant, Padding::kSymmetric),
              "the padding is of an unknown kind");
      check_size(rect.size());
      return rect.size();
    case StepKind::kWarp:
      require(within(Interpolation{step.mode}, Interpolation::kNearest, Interpolation::kBicubic),
              "a warp is nearest, bilinear or bicubic");
      check_size(rect.size());
      check_matrix(step);
      return rect.size();
    case StepKind::kResize:
      require(within(Interpolation{step.mode}, Interpolation::kNearest, Interpolation::kLanczos),
              "the interpolation is of an unknown kind");
      check_size(rect.size());
      return rect.size();
    case StepKind::kErase:
    case StepKind::kEraseOutput:
    case StepKind::kNoise:
      require(is_inside(rect, size), "the erased rectangle is outside the image");
      return size;
    case StepKind::kEdit:
      require(within(Edit{step.mode}, Edit::kNone, Edit::kBoxBlur), "an edit is of an unknown kind");
      require(std::abs(step.values[0]) <= kMaxAmount, "an edit's amount is not between -1e6 and 1e6");
      require(!step.is(Edit::kBoxBlur) || within(step.values[0], 0, kMaxBoxSigma),
              "a blur's radius is not between 0 and 64");
      return size;
    case StepKind::kBlur:
      require(step.values[0] > 0 && step.values[1] > 0, "a blur's sigma is not above 0");
      require(within(rect.width, 1, kMaxKernel) && within(rect.height, 1, kMaxKernel),
              "a blur's kernel size is not between 1 and 1,023");
      return size;
  }
  throw std::invalid_argument("a step is of an unknown kind");
}

}  // namespace

bool is_inside(const Rect& rect, Size size) {
  return within(rect.left, 0, size.width) && within(rect.width, 0, size.width - rect.left) &&
         within(rect.top, 0, size.height) && within(rect.height, 0, size.height - rect.top);
}

void check_source(const Source& source, int64_t pixel_bytes) {
  check_size(source.stored());
  require(within(source.orientation, 1, 8), "the orientation is not between 1 and 8");
  require(source.data_size >= 0 && source.index_size >= 0, "a length is negative");
  if (source.encoding == Encoding::kJpeg) {
    require(std::max(source.width, source.height) <= UINT16_MAX, "no JPEG has a side that long");
  } else if (source.encoding != Encoding::kRaw) {
    require(source.encoding == Encoding::kOther && is_png(bytes_at(source.data, source.data_size)),
            "the encoding is neither raw nor JPEG nor PNG");
  } else {
    require(
        source.data_size % pixel_bytes == 0 && source.data_size / pixel_bytes == source.width * source.height,
        "the raw pixels do not match the size");
  }
}

void check_job(const Job& job, Size upright) {
  Size size = upright;
  for (const Step& step : job.steps) size = check_step(step, size);
  require(std::ranges::is_sorted(job.steps, {}, &Step::follows_lookup), "only erasing may follow the lookup");
  require(job.lookup.table || std::ranges::none_of(job.steps, &Step::follows_lookup),
          "there is no lookup to follow");
  require(size == job.target.size, "the steps do not end at the size of the output");
}

void check_pixel_count(Size size) {
  if (size.width * size.height <= kMaxPixels) return;
  throw std::invalid_argument("the image would be " + std::to_string(size.width) + " x " +
                              std::to_string(size.height) + ", over 134,217,728 pixels");
}

}  // namespace tensoryard::image
