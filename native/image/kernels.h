// How often each kernel has run.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "kernels/table.h"
#include "kernels/vectorised.h"

namespace tensoryard::image {

enum class Kernel {
  kIndexedDecode,
  kLibjpegDecode,
  kResize,
  kResizePortable,
  kCopy,
  kPngDecode,
  kMask,
  kSamples,
  kInstances,
  kMosaic,
  kClipFirst,
  kScoutedDecode,
};

void count_run(Kernel kernel);
std::map<std::string, int64_t> kernel_counts();

}  // namespace tensoryard::image
