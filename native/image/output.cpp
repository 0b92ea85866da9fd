#include "output.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "checks.h"
#include "kernels.h"
#include "noise.h"
#include "numbers.h"

#ifdef TENSORYARD_AVX2
#include "avx2.h"
#endif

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
  for (; i + kPerWord * kRgb <= count * kRgb; i += kPerWord * kRgb) {
    for (int start = 0; start < kPerWord * kRgb; start += kPerWord) {
      uint64_t word = 0;
      for (int k = 0; k < kPerWord; ++k) {
        word |= uint64_t{item((start + k) % kRgb, pixels[i + start + k])} << k * 8 * sizeof(Item);
      }
      std::memcpy(out + (i + start) * sizeof(Item), &word, sizeof word);
    }
  }
  for (; i < count * kRgb; ++i) {
    const Item last = item(i % kRgb, pixels[i]);
    std::memcpy(out + i * sizeof last, &last, sizeof last);
  }
}

// Each channel's mean and deviation, repeated as the channels of a row are.
struct RowStatistics {
  static constexpr int64_t kRun = 64 * kRgb;

  explicit RowStatistics(const float* values) {
    for (int64_t i = 0; i < kRun + kRgb; ++i)
      means[i] = values[i % kRgb], deviations[i] = values[kRgb + i % kRgb];
  }

  float means[kRun + kRgb], deviations[kRun + kRgb];
};

void normalise(const uint8_t* __restrict levels, int64_t begin, int64_t end, const RowStatistics& statistics,
               float* __restrict out) {
  const float *means = statistics.means + begin % kRgb, *deviations = statistics.deviations + begin % kRgb;
  for (int64_t start = begin; start < end; start += RowStatistics::kRun) {
    for (int64_t i = 0, count = std::min(RowStatistics::kRun, end - start); i < count; ++i) {
      out[start + i] = (levels[start + i] / 255.0f - means[i]) / deviations[i];
    }
  }
}

#ifdef TENSORYARD_AVX2
// A batch is far larger than the cache, so these stores go around it, and nothing is read for them first.
TENSORYARD_AVX2 void normalise_avx2(const uint8_t* levels, int64_t count, const RowStatistics& statistics,
                                    float* out) {
  constexpr int64_t kLanes = sizeof(Vec) / sizeof(float);
  int64_t done = std::min<int64_t>(-reinterpret_cast<uintptr_t>(out) % sizeof(Vec) / sizeof(float), count);
  normalise(levels, 0, done, statistics, out);
  __m256 means[kRgb], deviations[kRgb];
  for (int k = 0; k < kRgb; ++k) {
    means[k] = _mm256_loadu_ps(statistics.means + done % kRgb + k * kLanes);
    deviations[k] = _mm256_loadu_ps(statistics.deviations + done % kRgb + k * kLanes);
  }
  // Two products whose sum rounds to level / 255, since the first is exact.
  const __m256 most = _mm256_set1_ps(257.0f / 65536), rest = _mm256_set1_ps(1.0 / 255 - 257.0 / 65536);
  while (done + kRgb * kLanes <= count) {
    for (int k = 0; k < kRgb; ++k, done += kLanes) {
      const __m256 level = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(levels + done)));
      _mm256_stream_ps(out + done, (level * most + level * rest - means[k]) / deviations[k]);
    }
  }
  _mm_sfence();
  normalise(levels, done, count, statistics, out);
}
#endif

void look_up(const uint8_t* pixels, int64_t count, const Lookup& lookup, uint8_t* out) {
  if (!lookup.statistics) {
    return with_item_type(lookup.item_size,
                          [&]<typename Item>() { look_up_items<Item>(pixels, count, lookup.table, out); });
  }
  require(lookup.type == NumberType::kFloat32 && lookup.item_size == sizeof(float),
          "only a lookup of float32 has statistics");
  const RowStatistics statistics(lookup.statistics);
  float* const numbers = reinterpret_cast<float*>(out);
#ifdef TENSORYARD_AVX2
  if (use_avx2()) return normalise_avx2(pixels, count * kRgb, statistics, numbers);
#endif
  normalise(pixels, 0, count * kRgb, statistics, numbers);
}

void erase(const Step& step, const Rect& rect, const Job& job) {
  with_float_type(job.lookup.type, [&]<typename Number>() {
    require(job.lookup.item_size == sizeof(Number), "the lookup's items are not of its type");
    const auto [left, top, width, height] = rect;
    const Number colour[] = {Number(step.fill[0]), Number(step.fill[1]), Number(step.fill[2])};
    auto state = std::bit_cast<uint64_t>(step.values[0]);
    for (int64_t y = top; y < top + height; ++y) {
      Number* const row =
          reinterpret_cast<Number*>(job.target.address) + (y * job.target.size.width + left) * kRgb;
      if (step.kind == StepKind::kNoise) {
        write_noise(row, width * kRgb, state);
      } else if (y > top) {
        std::copy_n(row - job.target.size.width * kRgb, width * kRgb, row);
      } else {
        for (int64_t x = 0; x < width; ++x) std::copy_n(colour, kRgb, row + x * kRgb);
      }
    }
  });
}

}  // namespace

void write_output(const Surface& canvas, const Job& job, Steps after_lookup) {
  uint8_t* const out = reinterpret_cast<uint8_t*>(job.target.address);
  const auto [width, height] = job.target.size;
  if (width == canvas.width) {
    look_up(canvas.data, width * canvas.height, job.lookup, out);
  } else {
    for (int64_t y = 0; y < canvas.height; ++y)
      look_up(canvas.row(y), canvas.width, job.lookup, out + y * width * kRgb * job.lookup.item_size);
  }
  for (const Step& step : after_lookup) {
    if (step.kind == StepKind::kPadOutput) {
      erase(step, {canvas.width, 0, width - canvas.width, canvas.height}, job);
      erase(step, {0, canvas.height, width, height - canvas.height}, job);
    } else {
      erase(step, step.rect, job);
    }
  }
}

}  // namespace tensoryard::image
