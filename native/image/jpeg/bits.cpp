#include "bits.h"

#include "markers.h"

namespace tensoryard::image::jpeg {

Unstuffed unstuff_portable(Bytes stuffed, uint8_t* out) {
  size_t read = 0, written = 0;
  while (read < stuffed.size()) {
    const uint8_t* from = stuffed.data() + read;
    const auto* prefix = static_cast<const uint8_t*>(std::memchr(from, kMarkerPrefix, stuffed.size() - read));
    const size_t plain = prefix ? prefix - from : stuffed.size() - read;
    std::memcpy(out + written, from, plain);
    read += plain, written += plain;
    if (read + 1 >= stuffed.size() || stuffed[read + 1] != 0) break;
    out[written++] = kMarkerPrefix;
    read += 2;
  }
  std::memset(out + written, 0, kUnstuffedPadding);
  return {read, written};
}

}  // namespace tensoryard::image::jpeg
