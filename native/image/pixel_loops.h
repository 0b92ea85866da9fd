// Colour arithmetic, written once: for one value, which compilers vectorise well on Arm, and for the lanes
// of x86's vectors, where they lose most of the time in moving bytes.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "picture.h"

namespace tensoryard::image {

inline float to_float(int32_t value) { return value; }
inline int32_t truncated(float value) { return value; }
inline int32_t magnitude(int32_t value) { return std::abs(value); }

template <typename Ints>
auto to_float(const Ints& values) {
  typedef float Floats __attribute__((vector_size(sizeof(Ints))));
  return __builtin_convertvector(values, Floats);
}

template <typename Floats>
auto truncated(const Floats& values) {
  typedef int32_t Ints __attribute__((vector_size(sizeof(Floats))));
  return __builtin_convertvector(values, Ints);
}

template <typename Ints>
Ints magnitude(const Ints& values) {
  return values < 0 ? -values : values;
}

template <typename Int>
Int lower(const Int& a, const Int& b) {
  return a < b ? a : b;
}

template <typename Int>
Int higher(const Int& a, const Int& b) {
  return a > b ? a : b;
}

inline uint8_t clamped(int32_t level) { return std::clamp(level, 0, 255); }

// An instruction set's loops over whole vectors, which return how many pixels or levels they have done.
struct NoVectors {
  template <bool kWrite, typename Visit>
  static int64_t visit_pixels(uint8_t*, int64_t, Visit, int32_t&) {
    return 0;
  }

  template <typename Change>
  static int64_t change_levels(uint8_t*, int64_t, Change) {
    return 0;
  }
};

template <typename Vectors, bool kWrite, typename Visit>
int32_t visit_pixels(const Surface& canvas, Visit visit) {
  uint8_t* const pixels = canvas.data;
  const int64_t count = canvas.width * canvas.height;
  int32_t sum = 0;
  const int64_t done = Vectors::template visit_pixels<kWrite>(pixels, count, visit, sum);
  for (int64_t i = done * kRgb; i < count * kRgb; i += kRgb) {
    int32_t r = pixels[i], g = pixels[i + 1], b = pixels[i + 2];
    visit(r, g, b);
    if (kWrite) {
      pixels[i] = clamped(r), pixels[i + 1] = clamped(g), pixels[i + 2] = clamped(b);
    } else {
      sum += r;
    }
  }
  return sum;
}

// Calls measure(r, g, b), with int32_t or vectors of them, and adds up what it leaves in r.
template <typename Vectors, typename Measure>
int32_t sum_over_pixels(const Surface& canvas, Measure measure) {
  return visit_pixels<Vectors, false>(canvas, measure);
}

// Calls change(r, g, b), and clamps and stores what it leaves in them.
template <typename Vectors, typename Change>
void change_pixels(const Surface& canvas, Change change) {
  visit_pixels<Vectors, true>(canvas, change);
}

// The same with change(level), for an edit that treats all channels alike.
template <typename Vectors, typename Change>
void change_levels(const Surface& canvas, Change change) {
  uint8_t* const levels = canvas.data;
  const int64_t count = canvas.width * canvas.height * kRgb;
  const int64_t done = Vectors::change_levels(levels, count, change);
  for (int64_t i = done; i < count; ++i) {
    int32_t level = levels[i];
    change(level);
    levels[i] = clamped(level);
  }
}

}  // namespace tensoryard::image
