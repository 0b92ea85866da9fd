#include "entries.h"
#include "vectors.h"

namespace tensoryard::avx2 {
namespace {

TENSORYARD_AVX2 void stream_vectors(uint8_t* to, const uint8_t* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += sizeof(Vec))
    _mm256_stream_si256(reinterpret_cast<Vec*>(to + at), load(from + at));
}

}  // namespace

void stream_lines(uint8_t* to, const uint8_t* from, size_t bytes) { stream_vectors(to, from, bytes); }

void finish_streaming() { _mm_sfence(); }

}  // namespace tensoryard::avx2
