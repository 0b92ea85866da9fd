// The 16-bit floats, on which compilers do not agree yet. Both round to the nearest, and ties to even, as
// torch does. Their conversions have no branches, so that the compiler vectorises them.
#pragma once

#include <bit>
#include <cstdint>

namespace tensoryard {

inline uint32_t either(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -uint32_t{condition};
  return (yes & mask) | (no & ~mask);
}

class BFloat16 {
 public:
  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = either(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0);
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class Float16 {
 public:
  Float16() = default;
  explicit Float16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const int32_t magnitude = bits & 0x7FFFFFFF;
    const uint32_t normal = (magnitude - kRebias + 0xFFF + (magnitude >> 13 & 1)) >> 13;
    // Adding a half shifts the value to where its last bit is worth 2^-24.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f) - 0x3F000000;
    const uint32_t finite = either(magnitude < 0x38800000, subnormal, normal);
    const uint32_t beyond = either(magnitude > 0x7F800000, 0x7E00, 0x7C00);  // NaN, or infinity.
    bits_ = either(magnitude >= 0x47800000, beyond, finite) | bits >> 31 << 15;
  }
  operator float() const {
    const uint32_t magnitude = bits_ & 0x7FFF;
    const uint32_t normal = (magnitude << 13) + either(magnitude >= 0x7C00, 2 * kRebias, kRebias);
    const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
    return std::bit_cast<float>(either(magnitude < 0x0400, subnormal, normal) | uint32_t{bits_} >> 15 << 31);
  }

 private:
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  uint16_t bits_;
};

}  // namespace tensoryard
