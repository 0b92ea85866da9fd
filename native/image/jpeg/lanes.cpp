#include "lanes.h"

#include "../kernels.h"

#ifdef TENSORYARD_AVX2

#include <algorithm>

#include "../avx2.h"

namespace tensoryard::image::jpeg {
namespace {

constexpr int kWidth = sizeof(Vec) / sizeof(uint32_t);  // Lanes in a vector.
static_assert(Lanes::kCount == 2 * kWidth);

// A lane's state is one byte, so that a byte shuffle can look up the next one. Its low three bits say which
// block of the MCU the lane is in, and the bit above is set for the lookup when that block has just ended.
// The byte is the second of 32 bits, where its high half reads as the offset of the next root table.
constexpr int kStateShift = 8;
constexpr int kBlockEnded = 8;
constexpr int kRootMask = 7 * HuffmanTables::kRootSpacing;
static_assert(HuffmanTables::kRootSpacing == 16 << kStateShift);

constexpr uint8_t make_state(int block, int root) { return root >> kStateShift | block; }

TENSORYARD_AVX2_INLINE Vec all(int value) { return _mm256_set1_epi32(value); }

// A vector's elements by way of memory. The barrier keeps compilers from extracting them, which is slower.
struct Elements {
  alignas(32) uint32_t at[kWidth] = {};

  TENSORYARD_AVX2_INLINE void set(Vec vector) {
    store(at, vector);
    asm("" : "+m"(at));
  }
};

// By hand, because the gather instruction is slow on AMD's CPUs and on many of Intel's.
TENSORYARD_AVX2_INLINE Vec gather(const Step* steps, const Elements& index) {
  Vec parts[kWidth];
  for (int i = 0; i < kWidth; ++i) parts[i] = all(std::bit_cast<int32_t>(steps[index.at[i]]));
  for (int i = 0; i < kWidth; i += 2) parts[i] = _mm256_blend_epi32(parts[i], parts[i + 1], 0b10101010);
  for (int i = 0; i < kWidth; i += 4) parts[i] = _mm256_blend_epi32(parts[i], parts[i + 2], 0b11001100);
  return _mm256_blend_epi32(parts[0], parts[4], 0b11110000);
}

// Eight bytes from each of the offsets 0, 1, 4 and 5, as big-endian 32-bit halves.
TENSORYARD_AVX2_INLINE Vec gather_bits(const uint8_t* input, const uint32_t* offsets) {
  Vec parts[4];
  for (int i = 0; i < 4; ++i) {
    int64_t word;
    std::memcpy(&word, input + offsets[i / 2 * 4 + i % 2], sizeof word);
    parts[i] = _mm256_set1_epi64x(word);
  }
  const Vec words = _mm256_blend_epi32(_mm256_blend_epi32(parts[0], parts[1], 0b11001100),
                                       _mm256_blend_epi32(parts[2], parts[3], 0b11001100), 0b11110000);
  return _mm256_shuffle_epi8(
      words, in_both_halves(_mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12)));
}

// A byte shuffle looks up 16 entries, and gives 0 for a negative index. So if table q is indexed by k - 16 q,
// and holds its difference from the table before, the exclusive or of four lookups covers 64 entries.
constexpr auto kSlotDifferences = [] {
  std::array<std::array<uint8_t, sizeof(Vec)>, 4> tables{};
  for (int k = 0; k < kBlockSize; ++k) {
    const uint8_t difference = k ^ kSlots[k] ^ (k < 16 ? 0 : (k - 16) ^ kSlots[k - 16]);
    tables[k / 16][k % 16] = tables[k / 16][k % 16 + 16] = difference;
  }
  return tables;
}();

// Replaces the zigzag position in each 16-bit coefficient number by its slot.
TENSORYARD_AVX2_INLINE Vec to_slots(Vec numbers) {
  Vec k = _mm256_and_si256(numbers, _mm256_set1_epi16(kBlockSize - 1));
  for (const auto& table : kSlotDifferences) {
    numbers = _mm256_xor_si256(numbers, _mm256_shuffle_epi8(load(&table), k));
    k = _mm256_sub_epi8(k, _mm256_set1_epi8(16));
  }
  return numbers;
}

// The low 16 bits of each element from `low`, and the high 16 from `high`.
TENSORYARD_AVX2_INLINE Vec join(Vec low, Vec high) { return _mm256_blend_epi16(low, high, 0b10101010); }

}  // namespace

// The working copy of eight lanes.
struct Lanes::Half {
  Vec position, latest, state;
  Vec high, low;      // The bits from `position` on.
  Vec step, escaped;  // The step taken last...
  Vec number, value;  // ...and the coefficient that it found.

  TENSORYARD_AVX2_INLINE void open(const Lanes& lanes, int first) {
    position = load(lanes.positions_ + first);
    latest = load(lanes.latest_ + first);
    state = load(lanes.states_ + first);
    step = load(lanes.previous_ + first);
    escaped = _mm256_cmpeq_epi32(advance(), all(Step::kEscape));
    refill(lanes.input_);
  }

  TENSORYARD_AVX2_INLINE void close(Lanes& lanes, int first) const {
    store(lanes.positions_ + first, position);
    store(lanes.latest_ + first, latest);
    store(lanes.states_ + first, state);
  }

  TENSORYARD_AVX2_INLINE Vec length() const { return _mm256_srli_epi32(step, 24); }
  TENSORYARD_AVX2_INLINE Vec advance() const {
    return _mm256_and_si256(_mm256_srli_epi32(step, 16), all(0xFF));
  }

  TENSORYARD_AVX2_INLINE void drop(Vec bits) {
    high = _mm256_or_si256(_mm256_sllv_epi32(high, bits),
                           _mm256_srlv_epi32(low, _mm256_sub_epi32(all(32), bits)));
    low = _mm256_sllv_epi32(low, bits);
  }

  TENSORYARD_AVX2_INLINE void refill(const uint8_t* input) {
    Elements offsets;
    offsets.set(_mm256_srli_epi32(position, 3));
    const Vec some = gather_bits(input, offsets.at), others = gather_bits(input, offsets.at + 2);
    high = pick<kEvenElements>(some, others);
    low = pick<kOddElements>(some, others);
    drop(_mm256_and_si256(position, all(7)));
  }

  // Where in the tables the next step is.
  TENSORYARD_AVX2_INLINE Vec next_index() const {
    const Vec root =
        _mm256_or_si256(_mm256_srli_epi32(high, 32 - kRootBits), _mm256_and_si256(state, all(kRootMask)));
    const Vec leaf =
        _mm256_or_si256(_mm256_srli_epi32(high, 32 - kLeafBits), _mm256_and_si256(step, all(0xFFFF)));
    return _mm256_blendv_epi8(root, leaf, escaped);
  }

  // An end of block finds a zero for the block's last coefficient. An escape finds one for the next
  // coefficient, without passing it.
  TENSORYARD_AVX2_INLINE void take(Vec next_step, Vec transitions) {
    step = next_step;
    escaped = _mm256_cmpeq_epi32(advance(), all(Step::kEscape));
    const Vec bits = _mm256_srlv_epi32(high, _mm256_sub_epi32(all(32), length()));
    value = _mm256_andnot_si256(escaped, _mm256_add_epi32(bits, step));
    position = _mm256_add_epi32(position, length());

    const Vec next = _mm256_add_epi32(latest, all(1)), block_end = _mm256_or_si256(next, all(kBlockSize - 1));
    latest = _mm256_min_epi32(_mm256_add_epi32(latest, advance()), block_end);
    number = _mm256_max_epi32(latest, next);
    const Vec ended =
        _mm256_and_si256(_mm256_cmpeq_epi32(latest, block_end), all(kBlockEnded << kStateShift));
    state = _mm256_shuffle_epi8(transitions, _mm256_or_si256(state, ended));
  }
};

// One call of run().
struct Lanes::Loop {
  Lanes& lanes;
  Half (&halves)[2];
  Elements (&index)[2];
  // Values, with their slots in the high 16 bits. They are written a round late, because a store whose
  // address is not yet known holds up the lookups behind it.
  Elements (&found)[kStepsPerRound][2];
  const Step* const steps = lanes.steps_;
  const uint8_t* const input = lanes.input_;
  uint32_t done = 0;

  TENSORYARD_AVX2_INLINE void write(int s, int h) {
    auto* blocks = reinterpret_cast<std::byte*>(lanes.blocks_);
#pragma GCC unroll 16
    for (int i = 0; i < kWidth; ++i) {
      const int16_t value = found[s][h].at[i];
      size_t slot = found[s][h].at[i] >> 16;
      asm(""
          : "+r"(blocks),
            "+r"(slot));  // Or compilers keep a pointer for each lane, and run out of registers.
      std::memcpy(blocks + (h * kWidth + i) * sizeof lanes.blocks_[0] + slot * sizeof value, &value,
                  sizeof value);
    }
  }

  TENSORYARD_AVX2_INLINE void step_half(int s, int h) {
    Half& half = halves[h];
    const Vec step = gather(steps, index[h]);
    write(s, h);
    half.take(step, load(lanes.transitions_));
    if (s + 1 < kStepsPerRound) {
      half.drop(half.length());
    } else {
      half.refill(input);
      store(lanes.previous_ + h * kWidth, step);
      const Vec past_goal = _mm256_cmpgt_epi32(half.latest, load(lanes.goals_ + h * kWidth));
      done |= _mm256_movemask_ps(_mm256_castsi256_ps(past_goal)) << h * kWidth;
    }
    index[h].set(half.next_index());
  }

  TENSORYARD_AVX2_INLINE void step_all(int s) {
    step_half(s, 0);
    step_half(s, 1);
    const Vec slots = to_slots(join(halves[0].number, _mm256_slli_epi32(halves[1].number, 16)));
    found[s][0].set(join(halves[0].value, _mm256_slli_epi32(slots, 16)));
    found[s][1].set(join(halves[1].value, slots));
  }

  // The arrays are apart from the Loop so that the barrier in Elements leaves the rest in registers.
  TENSORYARD_AVX2 static uint32_t run(Lanes& lanes) {
    Half halves[2];
    Elements index[2], found[kStepsPerRound][2];
    Loop loop{lanes, halves, index, found};
    halves[0].open(lanes, 0);
    halves[1].open(lanes, kWidth);
    index[0].set(halves[0].next_index());
    index[1].set(halves[1].next_index());
    do {
      static_assert(kStepsPerRound == 3);
      loop.step_all(0);
      loop.step_all(1);
      loop.step_all(2);
    } while (loop.done == 0);
    for (int s = 0; s < kStepsPerRound; ++s) loop.write(s, 0), loop.write(s, 1);
    halves[0].close(lanes, 0);
    halves[1].close(lanes, kWidth);
    return loop.done;
  }
};

void Lanes::prepare(const Frame& frame, const HuffmanTables& huffman, int64_t max_blocks,
                    const uint8_t* input) {
  steps_ = huffman.steps;
  input_ = input;
  std::ranges::fill(transitions_, 0);
  for (int block = 0; block < frame.blocks_per_mcu(); ++block) {
    const int next = (block + 1) % frame.blocks_per_mcu();
    transitions_[block] = make_state(block, huffman.ac[frame.component_of(block)]);
    transitions_[block + kBlockEnded] = make_state(next, huffman.dc[frame.component_of(next)]);
  }
  std::copy_n(transitions_, 16, transitions_ + 16);
  first_state_ = make_state(0, huffman.dc[0]) << kStateShift;
  for (int lane = 0; lane < kCount; ++lane) {
    std::memset(blocks(lane), 0, (max_blocks + kSurplusBlocks) * sizeof(Block));
  }
}

void Lanes::start(int lane, uint32_t position, int64_t count) {
  positions_[lane] = position;
  latest_[lane] = kBlockSize - 1;
  goals_[lane] = latest_[lane] + count * kBlockSize - 1;
  states_[lane] = first_state_;
  previous_[lane] = {0, Step::kEndOfBlock, 0};
}

void Lanes::park(int lane) {
  start(lane, 0, 1);
  previous_[lane] = HuffmanTables::kStandStill;
}

uint32_t Lanes::run() { return Loop::run(*this); }

}  // namespace tensoryard::image::jpeg

#endif
