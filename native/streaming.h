// Copies that skip the cache, for targets that are not read again soon.
#pragma once

#include <cstring>

#include "kernels/table.h"

namespace tensoryard {

// Like memcpy, for any address and size. Other threads see the bytes once this object is gone.
class StreamingCopier {
 public:
  StreamingCopier() = default;
  StreamingCopier(const StreamingCopier&) = delete;
  ~StreamingCopier() {
    if (kernels_.stream_lines) kernels_.finish_streaming();
  }

  void copy(uint8_t* to, const uint8_t* from, size_t bytes) const {
    if (!kernels_.stream_lines || bytes < kLeastBytes) {
      std::memcpy(to, from, bytes);
      return;
    }
    const size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
    const size_t lines = (bytes - head) / kLine * kLine;
    std::memcpy(to, from, head);
    kernels_.stream_lines(to + head, from + head, lines);
    std::memcpy(to + head + lines, from + head + lines, bytes - head - lines);
  }

 private:
  static constexpr size_t kLine = 64, kLeastBytes = 16 * kLine;
  const Kernels& kernels_ = kernels();
};

}  // namespace tensoryard
