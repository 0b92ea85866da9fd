#include "output.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "checks.h"
#include "kernels.h"
#include "noise.h"
#include "numbers.h"

namespace tensoryard::image {
namespace {

template <typename Item>
void look_up_items(const uint8_t* pixels, int64_t count, const uint8_t* table, uint8_t* out) {
  const auto item = [&](int channel, size_t level) {
    Item found;
    std::memcpy(&found, table + (channel * 256 + level) * sizeof found, sizeof found);
    return found;
  };
  // Stores are the limit, so small items are joined into little-endian words first.
  constexpr int kPerWord = sizeof(uint64_t) / sizeof(Item);
  int64_t i = 0;
  for (; i + kPerWord * kRgb <= count; i += kPerWord * kRgb) {
    for (int start = 0; start < kPerWord * kRgb; start += kPerWord) {
      uint64_t word = 0;
      for (int k = 0; k < kPerWord; ++k) {
        word |= uint64_t{item((start + k) % kRgb, pixels[i + start + k])} << k * 8 * sizeof(Item);
      }
      std::memcpy(out + (i + start) * sizeof(Item), &word, sizeof word);
    }
  }
  for (; i < count; ++i) {
    const Item last = item(i % kRgb, pixels[i]);
    std::memcpy(out + i * sizeof last, &last, sizeof last);
  }
}

// `count` is of levels, which are red, green and blue in turn.
void look_up(const uint8_t* pixels, int64_t count, const Lookup& lookup, uint8_t* out) {
  if (!lookup.statistics) {
    return with_item_type(lookup.item_size,
                          [&]<typename Item>() { look_up_items<Item>(pixels, count, lookup.table, out); });
  }
  require(lookup.type == NumberType::kFloat32 && lookup.item_size == sizeof(float),
          "only a lookup of float32 has statistics");
  const RowStatistics statistics(lookup.statistics);
  kernels().normalise(pixels, count, statistics, reinterpret_cast<float*>(out));
}

// Rows of `width` levels without padding, to rows of `out_width` items.
void look_up_rows(const uint8_t* levels, int64_t width, int64_t height, const Lookup& lookup, uint8_t* out,
                  int64_t out_width) {
  if (width == out_width) return look_up(levels, width * height, lookup, out);
  for (int64_t y = 0; y < height; ++y)
    look_up(levels + y * width, width, lookup, out + y * out_width * lookup.item_size);
}

// Each plane goes through a lookup whose three channels are all its own.
void look_up_planes(const Surface& canvas, const Job& job, Scratch& scratch) {
  const int64_t count = canvas.width * canvas.height, table_bytes = 256 * job.lookup.item_size;
  uint8_t* const planes = scratch.take<uint8_t>(kRgb * count);
  run_vectorised([=] {
    const uint8_t* __restrict const pixels = canvas.data;
    uint8_t* __restrict const red = planes, * __restrict const green = red + count, * __restrict const blue = green + count;
    for (int64_t i = 0, n = count; i < n; ++i)
      red[i] = pixels[i * kRgb], green[i] = pixels[i * kRgb + 1], blue[i] = pixels[i * kRgb + 2];
  });
  uint8_t* const table = scratch.take<uint8_t>(kRgb * table_bytes);
  float statistics[2 * kRgb];
  const Lookup of_plane{table, job.lookup.item_size, job.lookup.type,
                        job.lookup.statistics ? statistics : nullptr};
  for (int c = 0; c < kRgb; ++c) {
    for (int k = 0; k < kRgb; ++k) {
      std::memcpy(table + k * table_bytes, job.lookup.table + c * table_bytes, table_bytes);
      if (job.lookup.statistics)
        statistics[k] = job.lookup.statistics[c], statistics[kRgb + k] = job.lookup.statistics[kRgb + c];
    }
    uint8_t* const out = reinterpret_cast<uint8_t*>(job.target.address) + c * (job.target.bytes / kRgb);
    look_up_rows(planes + c * count, canvas.width, canvas.height, of_plane, out, job.target.size.width);
  }
}

void erase(const Step& step, const Rect& rect, const Job& job, Scratch& scratch) {
  with_float_type(job.lookup.type, [&]<typename Number>() {
    require(job.lookup.item_size == sizeof(Number), "the lookup's items are not of its type");
    Number *const out = reinterpret_cast<Number*>(job.target.address), *const row = scratch.take<Number>(
                                                                           rect.width * kRgb);
    for (int64_t i = 0; i < rect.width * kRgb; ++i) row[i] = Number(step.fill[i % kRgb]);
    const Size size = job.target.size;
    auto state = std::bit_cast<uint64_t>(step.values[0]);
    for (int64_t y = rect.top; y < rect.top + rect.height; ++y) {
      if (step.kind == StepKind::kNoise) write_noise(row, rect.width * kRgb, state);
      if (!job.lookup.planar) {
        std::copy_n(row, rect.width * kRgb, out + (y * size.width + rect.left) * kRgb);
        continue;
      }
      for (int c = 0; c < kRgb; ++c) {
        Number* const of_plane = out + (c * size.height + y) * size.width + rect.left;
        for (int64_t x = 0; x < rect.width; ++x) of_plane[x] = row[x * kRgb + c];
      }
    }
  });
}

}  // namespace

void normalise_range(const uint8_t* __restrict levels, int64_t begin, int64_t end,
                     const RowStatistics& statistics, float* __restrict out) {
  const float *means = statistics.means + begin % kRgb, *deviations = statistics.deviations + begin % kRgb;
  for (int64_t start = begin; start < end; start += RowStatistics::kRun) {
    for (int64_t i = 0, count = std::min(RowStatistics::kRun, end - start); i < count; ++i) {
      out[start + i] = (levels[start + i] / 255.0f - means[i]) / deviations[i];
    }
  }
}

void normalise_portable(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out) {
  normalise_range(levels, 0, count, statistics, out);
}

void write_output(const Surface& canvas, const Job& job, Steps after_lookup, Scratch& scratch) {
  const auto [width, height] = job.target.size;
  if (job.lookup.planar) {
    look_up_planes(canvas, job, scratch);
  } else {
    look_up_rows(canvas.data, canvas.width * kRgb, canvas.height, job.lookup,
                 reinterpret_cast<uint8_t*>(job.target.address), width * kRgb);
  }
  for (const Step& step : after_lookup) {
    if (step.kind == StepKind::kPadOutput) {
      erase(step, {canvas.width, 0, width - canvas.width, canvas.height}, job, scratch);
      erase(step, {0, canvas.height, width, height - canvas.height}, job, scratch);
    } else {
      erase(step, step.rect, job, scratch);
    }
  }
}

}  // namespace tensoryard::image
