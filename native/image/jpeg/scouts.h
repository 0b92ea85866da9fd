// Finding a scan's MCUs without reading it from its start.
//
// Huffman codes fall into step by themselves: a decoder that starts at any bit reads nonsense for a few MCUs,
// and then the same as a true one. So scouts, one in each vector lane, start at even distances and note where
// they take each MCU to end. Nothing they say is believed as such. But when a true decoder arrives at the
// very bit where a scout began an MCU, that scout's next note must be true too.
#pragma once

#include <vector>

#include "lanes.h"

namespace tensoryard::image::jpeg {

// What a scout knows at the end of an MCU. The sum and the count are since its start, modulo 2^16.
struct Note {
  uint32_t position;
  uint16_t dc_sum, faults;
  uint16_t last_dcs[2];  // Cb's and Cr's, unless the image is grey.
};

// The work of LaneCodes::scout(), which stops early when there is no more room for notes.
struct Survey {
  const uint8_t* input;                         // Unstuffed.
  uint32_t starts[kMaxLanes], ends[kMaxLanes];  // In bits.
  std::vector<Note> notes[kMaxLanes];
  int64_t room;  // Nonsense could make a note for every few bits.

  void add(int scout, const Note& note) {
    notes[scout].push_back(note);
    --room;
  }
};

class Scouts {
 public:
  // Whether this CPU has them, and they are faster than reading the scan in order.
  static bool pay_for(const Frame& frame);

  Scouts() = default;  // These know nothing.
  Scouts(const Frame& frame, const uint8_t* unstuffed, uint64_t bits, Scratch& scratch);

  // Passes the MCU at `position`, if a scout has found it sound. Positions must not go back.
  bool skip_mcu(uint64_t& position, Predictors& predictors) {
    for (; scout_ < kMaxLanes; ++scout_, note_ = 0) {
      const std::vector<Note>& notes = survey_.notes[scout_];
      while (note_ + 1 < notes.size() && notes[note_].position < position) ++note_;
      if (note_ + 1 >= notes.size()) continue;
      const Note &start = notes[note_], &end = notes[note_ + 1];
      if (start.position != position || start.faults != end.faults) return false;
      position = end.position;
      const uint16_t cb = grey_ ? 0 : end.last_dcs[0], cr = grey_ ? 0 : end.last_dcs[1];
      predictors[0] += end.dc_sum - start.dc_sum - cb - cr;
      predictors[1] += cb;
      predictors[2] += cr;
      ++note_;
      return true;
    }
    return false;
  }

 private:
  Survey survey_{};
  bool grey_ = false;
  size_t scout_ = 0, note_ = 0;  // The first note that may still serve.
};

}  // namespace tensoryard::image::jpeg
