// Huffman decoding of many parts of a scan at once.
//
// Each symbol must wait for the length of the one before, which leaves a CPU idle most of the time. But the
// seek index cuts a scan into independent runs, so each element of a vector, a lane, can decode its own.
// All lanes take one step at a time, and no branch depends on what they read.
//
// Nothing is checked step by step, either. Whatever the input, a lane stays in bounds because
//  - every string of bits leads to a step, whose table is filled;
//  - every symbol passes at least one coefficient, and at most the rest of its block;
//  - after each round of steps, decoding stops if a lane has passed its last coefficient.
#pragma once

#include "bits.h"
#include "huffman.h"
#include "idct.h"
#include "index.h"

namespace tensoryard::image::jpeg {

class Lanes {
 public:
  static constexpr int kCount = 16;  // Two vectors, so that one works while the other waits for its lookups.
  static constexpr int kStepsPerRound = kWindowBits / kMaxStepBits;

  // A lane that is done goes on to the end of the round.
  static constexpr int kSurplusBlocks = kStepsPerRound - 1;
  static constexpr int kMaxSurplusBits = (kStepsPerRound - 1) * kMaxStepBits;

  static constexpr int64_t max_bytes_read(int64_t blocks) {
    return (blocks + 1) * kBlockSize * kMaxSymbolBits / 8 + sizeof(uint64_t);
  }

  // For runs of up to `max_blocks`. `input` is unstuffed, and starts with eight zeros for parked lanes.
  void prepare(const Frame& frame, const HuffmanTables& huffman, int64_t max_blocks, const uint8_t* input);

  // Has a lane decode `count` blocks, starting with an MCU at bit `position` of the input.
  void start(int lane, uint32_t position, int64_t count);
  void park(int lane);

  // Decodes until some lanes are done, and returns a bit for each. Some lane must not be parked. Needs AVX2.
  uint32_t run();

  uint32_t position(int lane) const { return positions_[lane]; }

  // DC values are still differences. Before the next run(), zero a done lane's blocks and the surplus.
  Block* blocks(int lane) { return blocks_[lane] + 1; }

 private:
  struct Half;
  struct Loop;

  // Coefficients are numbered through a lane's blocks, in 16 bits. Block 0 takes writes that mean nothing.
  static constexpr int kLaneBlocks = 1 + kMaxStrideBlocks + kSurplusBlocks;
  static_assert(kLaneBlocks * kBlockSize <= 1 << 16);

  alignas(32) uint32_t positions_[kCount];
  int32_t latest_[kCount];  // The number of the coefficient that was passed last.
  int32_t goals_[kCount];   // A lane is done when latest_ is above this.
  uint32_t states_[kCount];
  Step previous_[kCount];

  uint8_t transitions_[32];  // The same 16 for each half of a vector.
  uint32_t first_state_;
  const Step* steps_;
  const uint8_t* input_;
  Block blocks_[kCount][kLaneBlocks];
};

}  // namespace tensoryard::image::jpeg
