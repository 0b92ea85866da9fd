// What Python asks of the image kernels. tensoryard/image/_steps.py mirrors these layouts.
//
// A job is a stored image, a short program of steps, and where to write the result. The kernels fold
// neighbouring steps together, so that only the pixels which reach the result are decoded and computed.
#pragma once

#include <cstdint>
#include <span>

namespace tensoryard::image {

struct Size {
  int64_t width, height;

  bool operator==(const Size&) const = default;
};

struct Rect {
  int64_t left, top, width, height;

  Size size() const { return {width, height}; }
  bool empty() const { return width == 0 || height == 0; }
};

// kRaw is rows of pixels without padding. kOther is any other file that Pillow reads.
enum class Encoding : int64_t { kRaw = 0, kJpeg = 1, kOther = 2 };

struct Source {
  int64_t data, data_size;    // Address and length of the stored bytes.
  int64_t index, index_size;  // The JPEG's seek index; empty if it has none.
  int64_t height, width;      // As stored, before orientation.
  int64_t orientation;        // EXIF: 1 to 8. Steps see the upright image.
  Encoding encoding;

  Size stored() const { return {width, height}; }
  Size upright() const { return orientation >= 5 ? Size{height, width} : stored(); }
};

enum class StepKind : int32_t {
  kSkip = 0,
  kCrop,    // Cut out `rect`, which lies inside the image.
  kPad,     // The same, but `rect` may reach outside, where the colour is `fill`.
  kResize,  // To the size of `rect`.
  kMirror,  // Swap left and right.
  kErase,   // Set `rect`, which lies inside the image, to `fill`.
  kEdit,    // Change the colours: `mode` is an Edit, and values[0] its amount.
};

// These are torchvision's, on uint8. The amount is a factor, or for kHue a shift in turns.
enum class Edit : int32_t { kNone = 0, kBrightness, kContrast, kSaturation, kHue };

struct Step {
  StepKind kind;
  int32_t mode;
  Rect rect;
  double values[6];
  double fill[3];

  bool moves_pixels() const { return kind >= StepKind::kCrop && kind <= StepKind::kMirror; }
};

// The bytes to write for each channel and level: an array of shape (3, 256, item_size).
struct Lookup {
  const uint8_t* table = nullptr;  // Without one, the levels themselves are written.
  int64_t item_size = 1;           // 1, 2, 4 or 8.
};

struct Target {
  int64_t address;  // Of height * width * 3 items, channels last.
  Size size;        // The steps must end at this size.
};

using Steps = std::span<const Step>;

struct Job {
  Steps steps;
  Lookup lookup;
  Target target;
};

}  // namespace tensoryard::image
