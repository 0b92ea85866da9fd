// The types of number that a batch of images may hold.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>

#include "job.h"

namespace tensoryard::image {

// Compilers do not agree on these two yet. Both round to the nearest, and ties to even.
class BFloat16 {
 public:
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

class Float16 {
 public:
  explicit Float16(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value), size = bits & 0x7FFFFFFF;
    const uint32_t normal = (size - 0x38000000 + 0xFFF + (size >> 13 & 1)) >> 13;
    // Next to a half, the last bit of a float is worth that of a subnormal.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5f) - 0x3F000000;
    const uint32_t infinite = size > 0x7F800000 ? 0x7E00 : 0x7C00;
    bits_ = (bits >> 16 & 0x8000) | (size >= 0x47800000 ? infinite : size < 0x38800000 ? subnormal : normal);
  }
  operator float() const {
    const float size = std::bit_cast<float>((bits_ & 0x7FFFu) << 13) * 0x1p112f;
    const uint32_t infinite = (bits_ & 0x7C00) == 0x7C00 ? 0x7F800000 : 0;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(size) | infinite | (bits_ & 0x8000u) << 16);
  }

 private:
  uint16_t bits_;
};

// Calls run<Number>().
template <typename Run>
void with_float_type(NumberType type, Run run) {
  switch (type) {
    case NumberType::kFloat16:
      return run.template operator()<Float16>();
    case NumberType::kBFloat16:
      return run.template operator()<BFloat16>();
    case NumberType::kFloat32:
      return run.template operator()<float>();
    case NumberType::kFloat64:
      return run.template operator()<double>();
    default:
      throw std::invalid_argument("the values are not floating-point numbers of 16, 32 or 64 bits");
  }
}

// Calls run<Item>() with the unsigned integer of 1, 2, 4 or 8 bytes.
template <typename Run>
void with_item_type(int64_t item_size, Run run) {
  switch (item_size) {
    case 1:
      return run.template operator()<uint8_t>();
    case 2:
      return run.template operator()<uint16_t>();
    case 4:
      return run.template operator()<uint32_t>();
    case 8:
      return run.template operator()<uint64_t>();
    default:
      throw std::invalid_argument("items must have 1, 2, 4 or 8 bytes");
  }
}

}  // namespace tensoryard::image
