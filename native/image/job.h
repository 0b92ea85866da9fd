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

enum class NumberType : int64_t {
  kOther = 0,
  kUint8,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kBool,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kUint64,
  kInt64,
};

// kRaw is rows of pixels without padding. kJpeg has been checked. Of other files, the kernels know JPEGs and
// PNGs by their first bytes.
enum class Encoding : int64_t { kRaw = 0, kJpeg = 1, kOther = 2 };

enum class Content : int64_t {
  kRgb = 0,  // Three bytes to a pixel. The others are planes, one after the other, when raw and when written.
  kSamples,  // Measurements of any type: native pixels, depth.
  kClasses,  // Numbers that must never be blended, so every step takes the nearest pixel.
  kInstances,  // The same, with a plane of bools for each object. instances.h has their stored form.
};

struct Source {
  int64_t data, data_size;    // Address and length of the stored bytes.
  int64_t index, index_size;  // A JPEG's seek index, or a byte for each instance: 0 leaves it out. Or empty.
  int64_t height, width;      // As stored, before orientation.
  int64_t orientation;        // EXIF: 1 to 8. Steps see the upright image.
  Encoding encoding;
  Content content = Content::kRgb;
  int64_t planes = 1;
  NumberType type = NumberType::kUint8;
  int32_t blends_alpha = false;  // Whether RGB shows a file's transparent pixels on this grey. Else alpha is
  int32_t background = 0;        // dropped, which shows the colours under it.

  Size stored() const { return {width, height}; }
  Size upright() const { return orientation >= 5 ? Size{height, width} : stored(); }
};

enum class StepKind : int32_t {
  kSkip = 0,
  kCrop,        // Cut out `rect`, which lies inside the image.
  kPad,         // The same, but `rect` may reach outside. `mode` is a Padding, and `fill` its constant.
  kResize,      // To the size of `rect`. `mode` is an Interpolation.
  kMirror,      // Swap left and right.
  kUpsideDown,  // Swap top and bottom.
  kWarp,        // Like kResize, by the 3 x 3 matrix from new to old positions: `values` and then a 1.
  kErase,       // Set `rect`, which lies inside the image, to `fill`.
  kEdit,        // `mode` is an Edit, and values[0] its amount.
  kBlur,        // By a Gaussian with the sigmas values[0] and values[1], cut off at the size of `rect`.
  // In an RGB job these three come last, after the lookup.
  kEraseOutput,  // Like kErase.
  kNoise,        // Set `rect` to standard normal noise. values[0] is the seed.
  kPadOutput,    // The very last: `fill` to the right and below, up to the size of `rect`.
  kNormalise,    // For planes: (sample / values[0] - mean) / deviation, with the job's `statistics`.
};

enum class Padding : int32_t { kConstant = 0, kEdge, kReflect, kSymmetric };
enum class Interpolation : int32_t { kNearest = 0, kBilinear, kBicubic, kLanczos };  // Pillow's.

enum class Edit : int32_t {
  kNone = 0,
  kBrightness,  // The amount of these three is a factor.
  kContrast,
  kSaturation,
  kHue,   // A shift in turns.
  kGrey,  // These four have no amount.
  kInvert,
  kAutocontrast,
  kEqualize,
  kSolarize,     // Levels from the amount up are inverted.
  kSolarizeAdd,  // The amount is added to levels below 128.
  kPosterize,    // The number of bits to keep.
  kSharpness,    // A factor.
  kBoxBlur,      // The sigma of Pillow's blur.
  kPermute,      // The number of an order of the channels, from 0 for RGB to 5 for BGR.
  kHsv,          // Three amounts: a shift of hue in turns, and factors for saturation and value.
};

struct Step {
  StepKind kind;
  int32_t mode;
  Rect rect;
  double values[8];
  double fill[3];

  bool moves_pixels() const { return kind >= StepKind::kCrop && kind <= StepKind::kWarp; }
  bool follows_lookup() const { return kind >= StepKind::kEraseOutput; }
  bool is_perspective() const { return values[6] != 0 || values[7] != 0; }  // For a kWarp, as the next.
  bool keeps_axes_apart() const { return values[1] == 0 && values[3] == 0 && !is_perspective(); }
  bool is(Edit edit) const { return kind == StepKind::kEdit && Edit{mode} == edit; }
};

// The bytes to write for each channel and level: an array of shape (3, 256, item_size).
struct Lookup {
  const uint8_t* table = nullptr;  // Without one, the levels themselves are written.
  int64_t item_size = 1;           // 1, 2, 4 or 8.
  NumberType type = NumberType::kOther;
  // Three means and three deviations, if the table is (level / 255 - mean) / deviation in float32. Vectors
  // compute that faster than they could look it up.
  const float* statistics = nullptr;
  bool planar = false;  // Whether the channels are written one after the other.
};

// What kNormalise makes of planes.
struct Statistics {
  struct OfPlane {
    double mean, deviation;
  };
  std::span<const OfPlane> planes;       // They repeat, if the image has more.
  NumberType type = NumberType::kOther;  // Of the result. kOther keeps the source's.
};

struct Target {
  int64_t address, bytes;
  Size size;  // The steps must end at this size.
};

using Steps = std::span<const Step>;

struct Job {
  Steps steps;
  Target target;
  Lookup lookup = {};          // For RGB.
  Statistics statistics = {};  // For planes.

  NumberType type_of_planes(const Source& source) const {
    return statistics.type == NumberType::kOther ? source.type : statistics.type;
  }
};

// A part of a mosaic. Its last step is a kPad to the whole mosaic, which says where it lies.
struct Tile {
  Source source;
  Steps steps;
};

}  // namespace tensoryard::image
