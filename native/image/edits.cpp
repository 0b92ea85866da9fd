#include "edits.h"

#include <array>
#include <numeric>

#include "edit_formulas.h"

namespace tensoryard::image {
namespace {

using Histogram = std::array<int32_t, 256>;
using Levels = std::array<uint8_t, 256>;

Levels unchanged_levels() {
  Levels levels;
  std::iota(levels.begin(), levels.end(), 0);
  return levels;
}

// Neighbours are often equal, so they are counted apart and need not wait for each other.
std::array<Histogram, kRgb> histograms_of(const uint8_t* pixels, int64_t count) {
  constexpr int kCounters = 4 * kRgb;
  Histogram counters[kCounters] = {};
  int64_t i = 0;
  for (; i + kCounters <= count * kRgb; i += kCounters) {
    for (int k = 0; k < kCounters; ++k) ++counters[k][pixels[i + k]];
  }
  for (; i < count * kRgb; ++i) ++counters[i % kRgb][pixels[i]];
  std::array<Histogram, kRgb> histograms{};
  for (int k = 0; k < kCounters; ++k) {
    for (int level = 0; level < 256; ++level) histograms[k % kRgb][level] += counters[k][level];
  }
  return histograms;
}

// The tables of Pillow's ImageOps.autocontrast and ImageOps.equalize.
Levels table_of(Edit edit, const Histogram& histogram, int64_t count) {
  int low = 0, high = 255;
  while (histogram[low] == 0) ++low;
  while (histogram[high] == 0) --high;
  Levels levels = unchanged_levels();
  if (edit == Edit::kAutocontrast && low < high) {
    const double scale = 255.0 / (high - low);
    for (int i = 0; i < 256; ++i) levels[i] = std::clamp(static_cast<int>(i * scale - low * scale), 0, 255);
  }
  if (const int64_t step = (count - histogram[high]) / 255; edit == Edit::kEqualize && step > 0) {
    for (int64_t i = 0, below = step / 2; i < 256; below += histogram[i++])
      levels[i] = std::min<int64_t>(below / step, 255);
  }
  return levels;
}

}  // namespace

void spread_levels(Edit edit, const Surface& canvas) {
  uint8_t* const pixels = canvas.data;
  const int64_t count = canvas.width * canvas.height;
  const auto histograms = histograms_of(pixels, count);
  Levels levels[kRgb];
  for (int c = 0; c < kRgb; ++c) levels[c] = table_of(edit, histograms[c], count);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count * kRgb; i += kRgb) {
    for (int c = 0; c < kRgb; ++c) pixels[i + c] = levels[c][pixels[i + c]];
  }
}

void edit_colours_portable(const Step& step, const Surface& canvas) {
  edit_colours_with<NoVectors>(step, canvas);
}

}  // namespace tensoryard::image
