// Copies of scattered rows. Python has checked every index before a kernel sees it.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <thread>
#include <vector>

#include "binding.h"

namespace tensoryard {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kBytesPerThread = 1 << 20;  // Below this, starting a thread costs more than it saves.
constexpr size_t kPrefetchLines = 16;        // About as many misses as one core can have in flight.

// Calls work(first, stop) on disjoint ranges that cover [0, count). Threads last for one call only, so a
// forked child inherits no broken pool.
template <typename Work>
void split_rows(size_t count, size_t row_bytes, size_t threads, Work work) {
  threads = std::max<size_t>(1, std::min(threads, count * std::max(row_bytes, kCacheLine) / kBytesPerThread));
  std::vector<std::jthread> others;
  for (size_t t = 1; t < threads; ++t)
    others.emplace_back(work, count * t / threads, count * (t + 1) / threads);
  work(size_t{0}, count / threads);
}

// kRowBytes is 0 when the size is known only at run time; otherwise memcpy compiles to a single move.
template <size_t kRowBytes>
void gather_range(uintptr_t base, size_t stride, const int64_t* index, size_t count, size_t row_bytes,
                  uint8_t* out) {
  if constexpr (kRowBytes != 0) row_bytes = kRowBytes;
  const auto row = [&](size_t i) { return reinterpret_cast<const uint8_t*>(base + index[i] * stride); };
  const size_t lines = std::min((row_bytes + kCacheLine - 1) / kCacheLine, kPrefetchLines);
  const size_t ahead = 2 * kPrefetchLines / lines;
  for (size_t i = 0; i < count; ++i) {
    if (i + ahead < count) {
      for (size_t line = 0; line < lines; ++line) __builtin_prefetch(row(i + ahead) + line * kCacheLine);
    }
    std::memcpy(out + i * row_bytes, row(i), row_bytes);
  }
}

void gather(uintptr_t base, size_t stride, Vector<const int64_t> index, size_t row_bytes, uintptr_t out,
            size_t threads) {
  if (row_bytes == 0) return;
  const auto kernel = row_bytes == 1   ? gather_range<1>
                      : row_bytes == 4 ? gather_range<4>
                      : row_bytes == 8 ? gather_range<8>
                                       : gather_range<0>;
  split_rows(index.size(), row_bytes, threads, [&](size_t first, size_t stop) {
    kernel(base, stride, index.data() + first, stop - first, row_bytes,
           reinterpret_cast<uint8_t*>(out) + first * row_bytes);
  });
}

// Threads share the bytes evenly, however uneven the spans are.
void copy_spans(Vector<const int64_t> sources, Vector<const int64_t> targets, Vector<const int64_t> sizes,
                size_t threads) {
  const size_t total = std::accumulate(sizes.data(), sizes.data() + sizes.size(), size_t{0});
  split_rows((total + kCacheLine - 1) / kCacheLine, kCacheLine, threads, [&](size_t first, size_t stop) {
    size_t start = 0;
    for (size_t i = 0; i < sizes.size(); start += sizes(i++)) {
      const size_t from = std::max(start, first * kCacheLine);
      const size_t to = std::min<size_t>(start + sizes(i), stop * kCacheLine);
      if (from >= to) continue;
      std::memmove(reinterpret_cast<uint8_t*>(targets(i)) + (from - start),
                   reinterpret_cast<const uint8_t*>(sources(i)) + (from - start), to - from);
    }
  });
}

}  // namespace

void bind_rows(nb::module_ module) {
  module.def("gather", &gather, WithoutGil());
  module.def("copy_spans", &copy_spans, WithoutGil());
}

}  // namespace tensoryard
