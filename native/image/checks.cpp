#include "checks.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "jpeg/markers.h"
#include "numbers.h"
#include "png_file.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kMaxSide = 1 << 30;    // Coordinates fit 32 bits, and byte counts 64.
constexpr int64_t kMaxPixels = 1 << 27;  // As in Python.
constexpr int64_t kMaxPlanes = 1 << 24;
constexpr double kMaxAmount = 1e6;    // Edited levels fit 32 bits before they are clamped.
constexpr int64_t kMaxKernel = 1023;  // A blur's time grows with these two.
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
  require(std::isfinite(warp.values[6]) && std::isfinite(warp.values[7]), "a perspective is not finite");
}

// Returns the size of the image after the step.
Size check_step(const Step& step, Size size) {
  const Rect& rect = step.rect;
  switch (step.kind) {
    case StepKind::kSkip:
    case StepKind::kMirror:
    case StepKind::kUpsideDown:
    case StepKind::kNormalise:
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
    case StepKind::kPadOutput:
      check_size(rect.size());
      require(rect.width >= size.width && rect.height >= size.height, "the output is smaller than the image");
      return rect.size();
    case StepKind::kEdit:
      require(within(Edit{step.mode}, Edit::kNone, Edit::kHsv), "an edit is of an unknown kind");
      require(std::abs(step.values[0]) <= kMaxAmount, "an edit's amount is not between -1e6 and 1e6");
      require(!step.is(Edit::kBoxBlur) || within(step.values[0], 0, kMaxBoxSigma),
              "a blur's radius is not between 0 and 64");
      require(!step.is(Edit::kPermute) || within(step.values[0], 0, 5), "channels have only six orders");
      require(!step.is(Edit::kHsv) ||
                  (within(step.values[1], 0, kMaxAmount) && within(step.values[2], 0, kMaxAmount)),
              "a gain is not between 0 and 1e6");
      return size;
    case StepKind::kBlur:
      require(step.values[0] > 0 && step.values[1] > 0, "a blur's sigma is not above 0");
      require(within(rect.width, 1, kMaxKernel) && within(rect.height, 1, kMaxKernel),
              "a blur's kernel size is not between 1 and 1,023");
      return size;
  }
  throw std::invalid_argument("a step is of an unknown kind");
}

// Without overflow, since a size alone may take 60 bits.
bool holds(int64_t bytes, Size size, int64_t pixel_bytes) {
  if (pixel_bytes == 0) return bytes == 0;
  return bytes % pixel_bytes == 0 && bytes / pixel_bytes == size.width * size.height;
}

void check_rgb_job(const Job& job) {
  require(std::ranges::is_sorted(job.steps, {}, &Step::follows_lookup), "only erasing may follow the lookup");
  for (const Step& step : job.steps) {
    require(step.kind != StepKind::kNormalise, "RGB is normalised by a lookup");
    require(step.kind != StepKind::kPadOutput || &step == &job.steps.back(), "the output is padded last");
  }
  require(job.lookup.table || std::ranges::none_of(job.steps, &Step::follows_lookup),
          "there is no lookup to follow");
}

void check_job_of_planes(const Job& job, Content content) {
  for (const Step& step : job.steps) {
    require(step.kind != StepKind::kEdit && step.kind != StepKind::kBlur, "only RGB has colours to change");
    require(step.kind != StepKind::kPadOutput, "only a lookup's output is padded");
    require(step.kind < StepKind::kNoise || content == Content::kSamples, "a mask holds only whole numbers");
    require(step.kind != StepKind::kNormalise || !job.statistics.planes.empty(), "there are no statistics");
  }
  require(job.statistics.type == NumberType::kOther ||
              (content == Content::kSamples && is_float(job.statistics.type)),
          "only samples change their type, and only to floats");
}

}  // namespace

int64_t pixel_bytes_of(const Source& source) {
  return source.content == Content::kRgb ? kRgb : source.planes * item_size_of(source.type);
}

bool is_inside(const Rect& rect, Size size) {
  return within(rect.left, 0, size.width) && within(rect.width, 0, size.width - rect.left) &&
         within(rect.top, 0, size.height) && within(rect.height, 0, size.height - rect.top);
}

void check_source(const Source& source) {
  check_size(source.stored());
  require(within(source.content, Content::kRgb, Content::kInstances), "the content is of an unknown kind");
  require(within(source.planes, 0, kMaxPlanes), "the number of planes is not between 0 and 2^24");
  require(within(source.orientation, 1, 8), "the orientation is not between 1 and 8");
  require(source.data_size >= 0 && source.index_size >= 0, "a length is negative");
  if (source.content == Content::kInstances) {
    require(source.type == NumberType::kBool && source.orientation == 1, "instances are upright bools");
  } else if (source.encoding == Encoding::kJpeg) {
    require(std::max(source.width, source.height) <= UINT16_MAX, "no JPEG has a side that long");
  } else if (source.encoding != Encoding::kRaw) {
    const Bytes file = bytes_at(source.data, source.data_size);
    require(source.encoding == Encoding::kOther &&
                (is_png(file) || (source.content == Content::kRgb && jpeg::is_jpeg(file))),
            "the encoding is neither raw nor JPEG nor PNG");
  } else {
    require(holds(source.data_size, source.stored(), pixel_bytes_of(source)),
            "the raw pixels do not match the size");
  }
}

Size check_steps(Steps steps, Size size) {
  for (const Step& step : steps) size = check_step(step, size);
  return size;
}

void check_job(const Job& job, const Source& source) {
  const Size size = check_steps(job.steps, source.upright());
  if (source.content == Content::kRgb) {
    check_rgb_job(job);
    check_target(job.target, size, kRgb * job.lookup.item_size);
  } else {
    check_job_of_planes(job, source.content);
    check_target(job.target, size, source.planes * item_size_of(job.type_of_planes(source)));
  }
}

void check_target(const Target& target, Size size, int64_t pixel_bytes) {
  require(size == target.size, "the steps do not end at the size of the output");
  require(holds(target.bytes, size, pixel_bytes), "an output has pixels of another size");
}

void check_pixel_count(Size size) {
  if (size.width * size.height <= kMaxPixels) return;
  throw std::invalid_argument("the image would be " + std::to_string(size.width) + " x " +
                              std::to_string(size.height) + ", over 134,217,728 pixels");
}

}  // namespace tensoryard::image
