// Huffman decoding (ITU-T T.81, F.2.2), by table.
//
// A block is one DC symbol and then AC symbols. A symbol is a Huffman word, which gives a run of zero
// coefficients and a size, followed by that many bits of value. A value whose first bit is 0 is negative, and
// is stored plus 2^size - 1. So the word and one more bit say all that there is to do, which is a Step.
//
// A code's root table has the step for each string of kRootBits. The few symbols that are too long for it
// take two steps: an escape drops their first kEscapeBits and names a leaf table, which has the step for the
// rest.
#pragma once

#include "markers.h"

namespace tensoryard::image::jpeg {

constexpr int kRootBits = 10;
constexpr int kEscapeBits = kRootBits - 1;
constexpr int kLeafBits = kMaxCodeLength + 1 - kEscapeBits;
constexpr int kMaxValueBits = 11;  // With 8-bit samples. A word that announces more counts as no symbol.
constexpr int kLongestRun = 15;    // With size 0 it stands for 16 zeros. Any other run then ends the block.
constexpr int kMaxSymbolBits = kMaxCodeLength + kMaxValueBits;
constexpr int kMaxStepBits = 19;  // So that three steps fit one window of bits.

// Bits that are no symbol get a step that drops one of them and ends the block. No leaf holds an escape.
struct Step {
  uint16_t bias;    // Turns the step's bits, read as a number, into the value. For an escape: the leaf table.
  uint8_t advance;  // Coefficients to move on by: the run plus one, or one of the constants below.
  uint8_t length;   // Bits to drop.

  // So a step is unsound just if it passes the end of its block by 1 to kBlockSize coefficients.
  static constexpr uint8_t kEscape = 0, kNoSymbol = kBlockSize + 1, kEndOfBlock = 2 * kBlockSize;

  // `window` starts with this step's bits.
  int16_t value(uint64_t window) const { return (window >> (64 - length)) + bias; }
};

// The tables of a frame, each known by its offset in `steps`. Components that share a code share its tables.
class HuffmanTables {
 public:
  static constexpr int kRootSpacing = 1 << 12;
  static constexpr int kFirstLeaf = 2 * kMaxComponents * kRootSpacing;

  // An escape that drops nothing and, on zero bits, leads to itself.
  static constexpr Step kStandStill = {kFirstLeaf, Step::kEscape, 0};

  // False if the codes need more leaves than there is room for, which no encoder's do.
  bool build(const Frame& frame);

  Step steps[1 << 16];
  int dc[kMaxComponents], ac[kMaxComponents];  // Root tables.

 private:
  bool add_code(const HuffmanCode& code, bool is_dc, Step* root);

  int next_leaf_;
};

}  // namespace tensoryard::image::jpeg
