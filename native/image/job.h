// What Python asks of the image kernels. tensoryard/table/_render.py mirrors these layouts.
#pragma once

#include <cstdint>

namespace tensoryard::image {

enum class Encoding : int64_t { kRaw = 0, kJpeg = 1 };  // kRaw: rows of RGB bytes, without padding.

struct Size {
  int64_t width, height;
};

struct Rect {
  int64_t left, top, width, height;
};

// One sample: turn it upright, cut out `box`, resize that to `resized`, cut out `window`, mirror it if
// `flip`, and paste it on a canvas of colour `fill`. Only the pixels that reach the canvas are computed.
struct Job {
  int64_t data, data_size;    // Address and length of the stored bytes.
  int64_t index, index_size;  // The JPEG's seek index; empty if it has none.
  Encoding encoding;
  Size stored;          // Before orientation.
  int64_t orientation;  // EXIF: 1 to 8.
  Rect box;             // Inside the upright image; not empty.
  Size resized;
  Rect window;  // Inside `resized`; may be empty.
  int64_t flip;
  int64_t paste_left, paste_top;  // The pasted window lies inside the canvas.
  int64_t fill;                   // 0xRRGGBB.
  Size canvas;
  int64_t out;  // Address of canvas.height * canvas.width * 3 output values, channels last.
};

enum class EditKind : int32_t { kNone = 0, kErase, kBrightness, kContrast, kSaturation, kHue };

// A change to the canvas, made after pasting. The colour edits are torchvision's, on uint8.
struct Edit {
  EditKind kind;
  float amount;                      // Factor, or the hue shift in turns.
  int32_t left, top, width, height;  // kErase: the rectangle, inside the canvas...
  int32_t colour;                    // ...and its new colour, 0xRRGGBB.
};

}  // namespace tensoryard::image
