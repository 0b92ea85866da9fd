// The weights that resize one axis.
#pragma once

#include <algorithm>
#include <cstdint>

#include "job.h"
#include "scratch.h"

namespace tensoryard::image {

// What a job does to one axis of the stored image.
struct Axis {
  int64_t box_start, box_length;
  int64_t resized;
  int64_t window_start, window_length;
  bool reversed;  // The window is written backwards.

  bool scaled() const { return resized != box_length; }
};

constexpr int kWeightBits = 14;
constexpr int kCoarseWeightBits = 8;

// Output i is the sum over k < taps of weights[i * taps + k] * input[first[i] + k]. The weights of an output
// add up to exactly 1 << kWeightBits, and its inputs lie in [begin, end).
struct Filter {
  int64_t outputs, taps;
  int64_t begin, end;
  int32_t* first;
  int16_t* weights;
  bool coarse;  // Weights are not negative and use only kCoarseWeightBits, so vectors can multiply bytes.
};

// Pillow's filters, but for the nearest: widened when shrinking so that every input counts, and cut off at
// the box.
Filter resize_filter(const Axis& axis, Interpolation interpolation, Scratch& scratch);

// Passes these samples through.
inline Filter identity_filter(int64_t start, int64_t length, Scratch& scratch) {
  return resize_filter({start, length, length, 0, length, false}, Interpolation::kBilinear, scratch);
}

// Bilinear, and never widened: output i shows the position start + i * step of `length` inputs. These are
// in 2^-32 of a pixel, and lie inside.
Filter sampling_filter(int64_t start, int64_t step, int64_t outputs, int64_t length, Scratch& scratch);

// Pillow's filters with weights that are not rounded. Output i has counts[i] inputs, so that a NaN spreads no
// further than they reach.
struct ExactFilter {
  int64_t outputs, taps;
  int32_t *first, *counts;
  double* weights;
};

ExactFilter exact_filter(int64_t length, int64_t resized, Interpolation interpolation, Scratch& scratch);

// Upsampling makes sample x of `full_length` from 3/4 of the stored sample x / 2, and 1/4 of this one.
inline int64_t next_nearest(int64_t x, int64_t full_length) {
  return std::clamp<int64_t>(x / 2 + x % 2 * 2 - 1, 0, (full_length - 1) / 2);
}

// The filter for chroma stored at half of `full_length`: libjpeg's upsampling and then `full`, in one step.
Filter fold_upsampling(const Filter& full, int64_t full_length, Scratch& scratch);

}  // namespace tensoryard::image
