// From a finished canvas to the numbers of the batch.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// Writes a canvas without padding to the job's target, and runs the steps that follow the lookup.
void write_output(const Surface& canvas, const Job& job, Steps after_lookup, Scratch& scratch);

// Each channel's mean and deviation, repeated as the channels of a row are.
struct RowStatistics {
  static constexpr int64_t kRun = 64 * kRgb;

  explicit RowStatistics(const float* values) {
    for (int64_t i = 0; i < kRun + kRgb; ++i)
      means[i] = values[i % kRgb], deviations[i] = values[kRgb + i % kRgb];
  }

  float means[kRun + kRgb], deviations[kRun + kRgb];
};

// (level / 255 - mean) / deviation, for levels that are red, green and blue in turn.
void normalise_portable(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out);
void normalise_range(const uint8_t* levels, int64_t begin, int64_t end, const RowStatistics& statistics,
                     float* out);

}  // namespace tensoryard::image
