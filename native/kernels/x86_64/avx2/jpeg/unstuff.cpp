#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx2::jpeg {

TENSORYARD_AVX2 Unstuffed unstuff(image::Bytes stuffed, uint8_t* out) {
  size_t read = 0, written = 0;
  while (read + sizeof(Vec) < stuffed.size()) {
    const Vec bytes = load(&stuffed[read]);
    store(out + written, bytes);
    const uint32_t prefixes =
        _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(char(kMarkerPrefix))));
    if (prefixes == 0) {
      read += sizeof(Vec), written += sizeof(Vec);
      continue;
    }
    const size_t kept = std::countr_zero(prefixes) + 1;
    if (stuffed[read + kept] != 0) break;
    read += kept + 1, written += kept;
  }
  const Unstuffed rest = unstuff_portable(stuffed.subspan(read), out + written);
  return {read + rest.read, written + rest.written};
}

}  // namespace tensoryard::avx2::jpeg
