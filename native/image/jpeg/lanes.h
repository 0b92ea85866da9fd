// Huffman decoding of many parts of a scan at once.
//
// Each symbol must wait for the length of the one before, which leaves a CPU idle most of the time. But the
// seek index cuts a scan into independent runs, so each element of a vector, a lane, can decode its own.
// All lanes take one step at a time, and no branch depends on what they read.
//
// Nothing is checked step by step, either. Whatever the input, a lane stays in bounds because
//  - every string of bits leads to some entry of a table;
//  - every symbol passes at least one coefficient, and at most the rest of its block;
//  - a lane that has passed its last coefficient takes at most kSurplusSteps more.
#pragma once

#include "../scratch.h"
#include "bits.h"
#include "huffman.h"
#include "idct.h"
#include "index.h"

namespace tensoryard::image::jpeg {

constexpr int kMaxLanes = 32;

// Where each lane is. Its coefficients are numbered through its blocks, in 16 bits. Block 0 takes writes that
// mean nothing.
struct Lanes {
  static constexpr int kSurplusSteps = 2;
  static constexpr int kSurplusBlocks = kSurplusSteps, kMaxSurplusBits = kSurplusSteps * kMaxStepBits;
  static_assert((1 + kMaxStrideBlocks + kSurplusBlocks) * kBlockSize < 1 << 16);

  static constexpr int64_t max_bytes_read(int64_t blocks) {
    return (blocks + 1) * kBlockSize * kMaxSymbolBits / 8 + sizeof(uint64_t);
  }

  // For runs of up to `max_blocks`. `input` is unstuffed, and starts with 16 zeros for parked lanes.
  Lanes(int count, int64_t max_blocks, const uint8_t* input, Scratch& scratch)
      : input(input),
        stride((1 + max_blocks + kSurplusBlocks) * kBlockSize),
        coefficients(reinterpret_cast<int16_t*>(scratch.take<Block>(count * stride / kBlockSize))) {
    std::memset(coefficients, 0, count * stride * sizeof(int16_t));
  }

  // Has a lane decode `count` blocks, starting with an MCU at bit `position` of the input.
  void start(int lane, uint32_t position, int64_t count) {
    positions[lane] = position;
    next[lane] = kBlockSize;
    goals[lane] = (1 + count) * kBlockSize;
    states[lane] = 0;
  }

  void park(int lane) { start(lane, 0, 0); }

  // DC values are still differences. Before decoding goes on, zero a done lane's blocks and the surplus.
  Block* blocks(int lane) const { return reinterpret_cast<Block*>(coefficients + lane * stride) + 1; }

  const uint8_t* const input;
  const int64_t stride;  // Coefficients from one lane to the next.
  int16_t* const coefficients;

  alignas(64) uint32_t positions[kMaxLanes];
  uint16_t next[kMaxLanes];    // The number of the first coefficient that is not yet passed...
  uint16_t goals[kMaxLanes];   // ...and what it is when the lane is done.
  uint16_t states[kMaxLanes];  // 0 at the start of an MCU. Any other meaning is up to the instruction set.
};

struct Survey;

// A frame's Huffman codes in the form that an instruction set needs, and its kernels that read them. The
// kernel lane_codes() makes one in scratch memory, or gives null for codes that HuffmanTables cannot hold.
class LaneCodes {
 public:
  virtual int lane_count() const = 0;

  // Decodes until some lanes are done, and returns a bit for each. Some lane must not be parked.
  virtual uint32_t decode(Lanes& lanes) const = 0;

  virtual void scout(Survey& survey) const = 0;  // See scouts.h.

 protected:
  ~LaneCodes() = default;
};

}  // namespace tensoryard::image::jpeg
