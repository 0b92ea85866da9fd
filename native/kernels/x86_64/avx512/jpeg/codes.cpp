#include "codes.h"

#include <algorithm>

namespace tensoryard::avx512::jpeg {
namespace {

// Enters the code's limits and bases, and returns the number of its words.
int add_lengths(Codes& codes, int slot, const HuffmanCode& code) {
  int word = 0, number = 0;
  for (int length = 1; length <= kMaxCodeLength; ++length, word *= 2) {
    const int spare = kMaxCodeLength - length;
    codes.bases[kMaxCodeLength * slot + spare] = number - word;
    word += code.counts[length - 1], number += code.counts[length - 1];
    const int limit = word << spare;
    if (spare % 4 != 0) {
      codes.limits[spare % 4 - 1][4 * slot + spare / 4] = limit / 2;
    } else if (spare != 0) {
      codes.quarter_limits[spare / 4 - 1].set(slot, limit / 2);
    } else {
      codes.last_limit.set(slot, limit);
    }
  }
  return number;
}

void add_symbols(Codes& codes, std::span<const uint8_t> symbols, bool is_dc) {
  std::ranges::transform(symbols, codes.symbols + codes.symbol_count, [=](uint8_t symbol) {
    const int run = symbol >> 4, size = symbol & 15;
    if (size > kMaxValueBits) return kNoSymbol;
    return !is_dc && size == 0 && run != kLongestRun ? kEndOfBlock : symbol;
  });
  codes.symbol_count += symbols.size();
}

}  // namespace

const LaneCodes* lane_codes(const Frame& frame, image::Scratch& scratch) {
  Codes& codes = *new (scratch.take<Codes>(1)) Codes();
  const auto code_in = [&](int slot) {
    const Component& component = frame.components[slot / 2];
    return slot % 2 ? component.ac : component.dc;
  };
  int first_symbols[2];  // Of the latest DC code and the latest AC code.
  for (int slot = 0; slot < 2 * frame.component_count; ++slot) {
    const HuffmanCode code = code_in(slot);
    const size_t count = add_lengths(codes, slot, code);
    // Cb and Cr nearly always share their codes, and each page of symbols costs time.
    if (slot < 2 || code != code_in(slot - 2)) {
      first_symbols[slot % 2] = codes.symbol_count;
      add_symbols(codes, {code.symbols, count}, slot % 2 == 0);
    }
    codes.first_symbol.set(slot, first_symbols[slot % 2]);
  }
  for (int block = 0; block < frame.blocks_per_mcu(); ++block) {
    const int next = (block + 1) % frame.blocks_per_mcu();
    codes.dc_code.set(block, SmallTable::key(2 * frame.component_of(block)));
    codes.next_block.set(block, SmallTable::key(next));
    codes.next_dc_code.set(block, SmallTable::key(2 * frame.component_of(next)));
  }
  return &codes;
}

}  // namespace tensoryard::avx512::jpeg
