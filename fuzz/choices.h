// What the fuzz targets share: decisions that are read from the end of the input.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "image/picture.h"

namespace tensoryard::image {

using Buffer = std::vector<uint8_t>;

inline void check(bool condition, const char* claim) {
  if (condition) return;
  std::fprintf(stderr, "untrue: %s\n", claim);
  std::abort();
}

class Choices {
 public:
  explicit Choices(Bytes bytes) : bytes_(bytes) {}

  int64_t between(int64_t low, int64_t high) {
    const int byte = next();
    return low + (byte << 8 | next()) % (high - low + 1);
  }

  template <typename Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[between(0, values.size() - 1)];
  }

  Rect inside(Size size) {
    const int64_t width = between(1, size.width), height = between(1, size.height);
    return {between(0, size.width - width), between(0, size.height - height), width, height};
  }

 private:
  int next() { return bytes_[bytes_.size() - 1 - used_++ % bytes_.size()]; }

  Bytes bytes_;
  size_t used_ = 0;
};

inline Buffer damaged(Buffer bytes, Choices& choose) {
  for (int64_t n = choose.between(1, 4); n > 0; --n) {
    bytes[choose.between(0, bytes.size() - 1)] = choose.between(0, 255);
  }
  if (choose.between(0, 7) != 0) return bytes;
  return Buffer(bytes.begin(), bytes.begin() + choose.between(0, bytes.size()));
}

}  // namespace tensoryard::image
