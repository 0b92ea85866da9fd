#include "huffman.h"

#include <algorithm>
#include <iterator>

#include "kernels/vectorised.h"

namespace tensoryard::image::jpeg {
namespace {

constexpr Step kNoSymbol = {0, Step::kNoSymbol, 1};

static_assert(kMaxSymbolBits - kEscapeBits <= kMaxStepBits &&
              kEscapeBits - 1 + kMaxValueBits <= kMaxStepBits);

void fill(Step* steps, int count, Step step) {
  for (int i = 0; i < count; ++i) steps[i] = step;
}

// Enters a word of `length` bits in a table that is indexed by `table_bits`, which are more.
void enter(Step* table, int table_bits, uint32_t word, int length, uint8_t advance, int size) {
  const int half = 1 << (table_bits - length - 1);
  const uint16_t positive = -(word << size), negative = positive - ((1 << size) - 1);
  fill(table + 2 * word * half, half, {negative, advance, static_cast<uint8_t>(length + size)});
  fill(table + (2 * word + 1) * half, half, {positive, advance, static_cast<uint8_t>(length + size)});
}

}  // namespace

bool HuffmanTables::add_code(const HuffmanCode& code, bool is_dc, Step* root) {
  fill(root, 1 << kRootBits, kNoSymbol);
  const auto leaf_for = [&](uint32_t prefix) -> Step* {
    Step* escapes = root + 2 * prefix;
    if (escapes->advance != Step::kEscape) {
      if (next_leaf_ == std::ssize(steps)) return nullptr;
      fill(escapes, 2, {static_cast<uint16_t>(next_leaf_), Step::kEscape, kEscapeBits});
      fill(steps + next_leaf_, 1 << kLeafBits, kNoSymbol);
      next_leaf_ += 1 << kLeafBits;
    }
    return steps + escapes->bias;
  };

  // Words count upwards, and gain a zero bit whenever they get longer.
  const uint8_t* symbol = code.symbols;
  uint32_t word = 0;
  for (int length = 1; length <= kMaxCodeLength; ++length, word *= 2) {
    for (int left = code.counts[length - 1]; left > 0; --left, ++word, ++symbol) {
      const int run = *symbol >> 4, size = *symbol & 15;
      const uint8_t advance = !is_dc && size == 0 && run != kLongestRun ? Step::kEndOfBlock : run + 1;
      if (size > kMaxValueBits) continue;
      if (length < kRootBits && length + size <= kMaxStepBits) {
        enter(root, kRootBits, word, length, advance, size);
      } else {
        const int rest = length - kEscapeBits;
        Step* leaf = leaf_for(word >> rest);
        if (leaf == nullptr) return false;
        enter(leaf, kLeafBits, word % (1 << rest), rest, advance, size);
      }
    }
  }
  return true;
}

bool HuffmanTables::build(const Frame& frame) {
  steps[kFirstLeaf] = kStandStill;
  next_leaf_ = kFirstLeaf + (1 << kLeafBits);
  HuffmanCode codes[2 * kMaxComponents];
  int count = 0;
  bool fits = true;
  const auto root_for = [&](const HuffmanCode& code, bool is_dc) {
    const int place = std::find(codes, codes + count, code) - codes;
    if (place == count) {
      codes[count++] = code;
      run_vectorised([&] { fits &= add_code(code, is_dc, steps + place * kRootSpacing); });
    }
    return place * kRootSpacing;
  };
  for (int c = 0; c < frame.component_count; ++c) {
    dc[c] = root_for(frame.components[c].dc, true);
    ac[c] = root_for(frame.components[c].ac, false);
  }
  return fits;
}

}  // namespace tensoryard::image::jpeg
