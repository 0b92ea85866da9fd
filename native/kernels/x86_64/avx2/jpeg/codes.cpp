#include "codes.h"

#include <algorithm>

namespace tensoryard::avx2::jpeg {

// The first table is luma's DC, so an MCU starts in state 0.
const LaneCodes* lane_codes(const Frame& frame, image::Scratch& scratch) {
  Codes& codes = *new (scratch.take<Codes>(1)) Codes;
  if (!codes.huffman.build(frame)) return nullptr;
  const auto state = [](int block, int root) { return root >> kStateShift | block; };
  for (int block = 0; block < frame.blocks_per_mcu(); ++block) {
    const int next = (block + 1) % frame.blocks_per_mcu();
    codes.transitions[block] = state(block, codes.huffman.ac[frame.component_of(block)]);
    codes.transitions[block + kBlockEnded] = state(next, codes.huffman.dc[frame.component_of(next)]);
  }
  std::copy_n(codes.transitions, 16, codes.transitions + 16);
  return &codes;
}

}  // namespace tensoryard::avx2::jpeg
