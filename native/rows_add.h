// Adding one row to another, element by element.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "halves.h"

namespace tensoryard {

// A mapped file need not be aligned, hence the copies.
template <typename T>
[[gnu::always_inline]] inline void add_elements(uint8_t* __restrict to, const uint8_t* __restrict from,
                                                size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    T total, term;
    std::memcpy(&total, to + i * sizeof(T), sizeof(T));
    std::memcpy(&term, from + i * sizeof(T), sizeof(T));
    total = static_cast<T>(total + term);  // The 16-bit floats are added as floats.
    std::memcpy(to + i * sizeof(T), &total, sizeof(T));
  }
}

}  // namespace tensoryard
