#include <algorithm>

#include "entries.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

TENSORYARD_AVX2 void stream_vectors(uint8_t* to, const uint8_t* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(Vec))
    _mm256_stream_si256(reinterpret_cast<Vec*>(to + at), load(from + at));
}

// A core has few lines in flight, so only the start of a row is fetched ahead, and the processor does the
// rest. That fetch passes the second-level cache by, which then keeps the table's page tables.
TENSORYARD_AVX2 void stream_each_row(uint8_t* to, uintptr_t table, size_t stride,
                                     std::span<const int64_t> index, size_t bytes) {
  const size_t ahead = bytes <= 128 ? 16 : 8;
  const auto row = [&](size_t i) { return reinterpret_cast<const uint8_t*>(table + index[i] * stride); };
  for (size_t i = 0; i < index.size(); ++i) {
    __builtin_prefetch(row(std::min(i + ahead, index.size() - 1)), 0, 0);
    stream_vectors(to + i * bytes, row(i), bytes);
  }
}

}  // namespace

void stream_lines(uint8_t* to, const uint8_t* from, size_t bytes) { stream_vectors(to, from, bytes); }

void stream_rows(uint8_t* to, uintptr_t table, size_t stride, std::span<const int64_t> index, size_t bytes) {
  stream_each_row(to, table, stride, index, bytes);
}

void finish_streaming() { _mm_sfence(); }

}  // namespace tensoryard::avx2
