// The types of number that a batch of images may hold.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "halves.h"
#include "job.h"

namespace tensoryard::image {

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
