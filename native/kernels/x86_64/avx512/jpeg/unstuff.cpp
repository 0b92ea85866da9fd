#include <algorithm>

#include "../vectors.h"
#include "entries.h"

namespace tensoryard::avx512::jpeg {

TENSORYARD_AVX512 Unstuffed unstuff(image::Bytes stuffed, uint8_t* out) {
  const Vec prefix = _mm512_set1_epi8(char(kMarkerPrefix));
  size_t written = 0;
  uint64_t carry = 0;  // 1 if the first byte is stuffing.
  for (size_t read = 0;; read += sizeof(Vec)) {
    // Bytes past the end read as prefixes, and so as a marker.
    const uint8_t* const from = stuffed.data() + read;
    const uint64_t present = _bzhi_u64(~0ull, std::min(stuffed.size() - read, sizeof(Vec)));
    const Vec bytes = _mm512_mask_loadu_epi8(prefix, present, from);
    const uint64_t goes_on = stuffed.size() - read > sizeof(Vec) && from[sizeof(Vec)] == 0;
    const uint64_t prefixes = _mm512_cmpeq_epi8_mask(bytes, prefix);
    const uint64_t markers = prefixes & ~(_mm512_testn_epi8_mask(bytes, bytes) >> 1 | goes_on << 63);
    const uint64_t data = ~(prefixes << 1 | carry);
    store(out + written, _mm512_mask_compress_epi8(bytes, data, bytes));
    if (markers != 0) {
      const int before = std::countr_zero(markers);
      written += std::popcount(_bzhi_u64(data, before));
      std::memset(out + written, 0, kUnstuffedPadding);
      return {read + before, written};
    }
    written += std::popcount(data);
    carry = prefixes >> 63;
  }
}

}  // namespace tensoryard::avx512::jpeg
