#include "lanes.h"

#include "../kernels.h"

#ifdef TENSORYARD_AVX2

#include <algorithm>

#include "lane_vector.h"

namespace tensoryard::image::jpeg {
namespace {

static_assert(Lanes::kCount == 2 * kWidth);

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

}  // namespace

// The working copy of eight lanes.
struct Lanes::Half : LaneVector {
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
  first_state_ = make_transitions(frame, huffman, transitions_);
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
