// Finding a scan's MCUs without reading it from its start.
//
// Huffman codes fall into step by themselves: a decoder that starts at any bit reads nonsense for a few MCUs,
// and then the same as a true one. So 16 scouts, one in each vector lane, start at even distances and note
// where they take each MCU to end. Nothing they say is believed as such. But when a true decoder arrives at
// the very bit where a scout began an MCU, that scout's next note must be true too.
#pragma once

#include <vector>

#include "huffman.h"

namespace tensoryard::image::jpeg {

class Scouts {
 public:
  static constexpr int kCount = 16;

  // Whether this CPU has them, and they are faster than reading the scan in order.
  static bool pay_for(const Frame& frame);

  Scouts() = default;  // These know nothing.
  Scouts(const Frame& frame, const HuffmanTables& huffman, const uint8_t* unstuffed, uint64_t bits);

  // Passes the MCU at `position`, if a scout has found it sound. Positions must not go back.
  bool skip_mcu(uint64_t& position, Predictors& predictors);

 private:
  struct Loop;

  // The sums and the count are since the scout's start, modulo 2^16.
  struct Note {
    uint32_t position;
    uint16_t dc_sums[kMaxComponents], faults;
  };

  std::vector<Note> notes_[kCount];
  size_t scout_ = 0, note_ = 0;  // The first note that may still serve.
};

}  // namespace tensoryard::image::jpeg
