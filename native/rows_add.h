// Adding one row to another, element by element.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tensoryard {

// The 16-bit floats are added as floats and rounded to the nearest, as torch does it. Their conversions
// have no branches, so that the compiler vectorises them.

inline uint32_t either(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -uint32_t{condition};
  return (yes & mask) | (no & ~mask);
}

struct BFloat16 {
  uint16_t bits;

  float widened() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  BFloat16 operator+(BFloat16 other) const {
    // A NaN here has nothing in its low half, so rounding leaves it a NaN.
    const uint32_t sum = std::bit_cast<uint32_t>(widened() + other.widened());
    return {static_cast<uint16_t>((sum + 0x7FFF + (sum >> 16 & 1)) >> 16)};
  }
};

struct Float16 {
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  uint16_t bits;

  float widened() const {
    const uint32_t magnitude = bits & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + either(magnitude >= 0x7C00, 2 * kRebias, kRebias);
    const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
    return std::bit_cast<float>(either(magnitude < 0x0400, subnormal, normal) | uint32_t{bits} >> 15 << 31);
  }

  Float16 operator+(Float16 other) const {
    const uint32_t sum = std::bit_cast<uint32_t>(widened() + other.widened());
    const int32_t magnitude = sum & 0x7FFFFFFF;
    const uint32_t normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Adding a half shifts the value to where its last bit is worth 2^-24.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3F000000;
    const uint32_t finite = either(magnitude < 0x38800000, subnormal, normal);
    const uint32_t beyond = either(magnitude > 0x7F800000, 0x7E00, 0x7C00);  // NaN, or infinity.
    return {static_cast<uint16_t>(either(magnitude >= 0x47800000, beyond, finite) | sum >> 31 << 15)};
  }
};

// A mapped file need not be aligned, hence the copies.
template <typename T>
[[gnu::always_inline]] inline void add_elements(uint8_t* __restrict to, const uint8_t* __restrict from,
                                                size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i) {
    T total, term;
    std::memcpy(&total, to + i * sizeof(T), sizeof(T));
    std::memcpy(&term, from + i * sizeof(T), sizeof(T));
    total = total + term;
    std::memcpy(to + i * sizeof(T), &total, sizeof(T));
  }
}

}  // namespace tensoryard
