#include "kernels.h"

#include <atomic>
#include <iterator>

namespace tensoryard::image {
namespace {

// In the order of Kernel.
constexpr const char* kNames[] = {"seek-index decode",
                                  "libjpeg-turbo cropped decode",
                                  "resize",
                                  "resize (portable)",
                                  "copy without resizing",
                                  "libpng decode",
                                  "mask",
                                  "planes of samples",
                                  "instance masks",
                                  "mosaic",
                                  "resize of text or line art",
                                  "decode without a stored index"};

std::atomic<int64_t> runs[std::size(kNames)];

}  // namespace

void count_run(Kernel kernel) { runs[static_cast<int>(kernel)].fetch_add(1, std::memory_order_relaxed); }

std::map<std::string, int64_t> kernel_counts() {
  std::map<std::string, int64_t> counts;
  for (size_t i = 0; i < std::size(kNames); ++i) counts[kNames[i]] = runs[i];
  return counts;
}

}  // namespace tensoryard::image
