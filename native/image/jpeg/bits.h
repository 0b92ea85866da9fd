// Reading a scan's bits. In the file, each data byte 0xFF is followed by a stuffed 0x00, so that it cannot
// be taken for a marker. Decoders read from a copy without those bytes, which lets them load 64 bits at once.
#pragma once

#include <bit>
#include <cstring>

#include "../picture.h"

namespace tensoryard::image::jpeg {

static_assert(std::endian::native == std::endian::little);

constexpr int kWindowBits = 57;  // The bits that peek() gives wherever in a byte it starts.

// The bits from `position` on, the first in the highest place.
inline uint64_t peek(const uint8_t* bytes, uint64_t position) {
  uint64_t word;
  std::memcpy(&word, bytes + position / 8, sizeof word);
  return __builtin_bswap64(word) << position % 8;
}

constexpr size_t kUnstuffedPadding = 64;

struct Unstuffed {
  size_t read, written;
};

// Copies data bytes up to the first marker or the end, and then writes kUnstuffedPadding zeros.
Unstuffed unstuff_portable(Bytes stuffed, uint8_t* out);

}  // namespace tensoryard::image::jpeg
