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

// The same for every type. A bool is a byte.
template <typename Run>
void with_number_type(NumberType type, Run run) {
  switch (type) {
    case NumberType::kBool:
    case NumberType::kUint8:
      return run.template operator()<uint8_t>();
    case NumberType::kInt8:
      return run.template operator()<int8_t>();
    case NumberType::kUint16:
      return run.template operator()<uint16_t>();
    case NumberType::kInt16:
      return run.template operator()<int16_t>();
    case NumberType::kUint32:
      return run.template operator()<uint32_t>();
    case NumberType::kInt32:
      return run.template operator()<int32_t>();
    case NumberType::kUint64:
      return run.template operator()<uint64_t>();
    case NumberType::kInt64:
      return run.template operator()<int64_t>();
    default:
      return with_float_type(type, run);
  }
}

inline bool is_float(NumberType type) { return type >= NumberType::kFloat16 && type <= NumberType::kFloat64; }

inline int64_t item_size_of(NumberType type) {
  int64_t size = 0;
  with_number_type(type, [&]<typename Number>() { size = sizeof(Number); });
  return size;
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
