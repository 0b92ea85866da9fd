#include "lane_vector.h"

namespace tensoryard::avx2::jpeg {
namespace {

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

TENSORYARD_AVX2_INLINE Vec load_widened(const uint16_t* from) {
  return _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

TENSORYARD_AVX2_INLINE void store_narrowed(uint16_t* to, Vec values) {
  const __m128i words = _mm_packus_epi32(_mm256_castsi256_si128(values), _mm256_extracti128_si256(values, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), words);
}

// The working copy of eight lanes, which numbers the coefficients of all lanes in one series. Between calls a
// lane's state is the offset of its next table, root or leaf, plus its block.
struct Half : LaneVector {
  Vec origin;  // Turns Lanes::next into `latest`.
  Vec goal;

  TENSORYARD_AVX2_INLINE void open(const Lanes& lanes, int first) {
    const Vec numbers = _mm256_add_epi32(all(first), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    origin = _mm256_add_epi32(_mm256_mullo_epi32(numbers, all(lanes.stride)), all(-1));
    position = load(lanes.positions + first);
    latest = _mm256_add_epi32(origin, load_widened(lanes.next + first));
    goal = _mm256_add_epi32(origin, load_widened(lanes.goals + first));

    const Vec parked = _mm256_cmpeq_epi32(latest, goal);
    goal = _mm256_sub_epi32(goal, parked);  // It never gets there.
    const Vec states =
        _mm256_blendv_epi8(load_widened(lanes.states + first), all(HuffmanTables::kStandStill.bias), parked);
    const Vec block = _mm256_and_si256(states, all(kBlockMask));
    state = _mm256_or_si256(_mm256_and_si256(states, all(kRootMask)), _mm256_slli_epi32(block, kStateShift));
    step = _mm256_sub_epi32(states, block);
    escaped = _mm256_cmpgt_epi32(states, all(HuffmanTables::kFirstLeaf - 1));
    refill(lanes.input);
  }

  TENSORYARD_AVX2_INLINE void close(Lanes& lanes, int first) const {
    store(lanes.positions + first, position);
    store_narrowed(lanes.next + first, _mm256_sub_epi32(latest, origin));
    const Vec block = _mm256_and_si256(_mm256_srli_epi32(state, kStateShift), all(kBlockMask));
    const Vec table = _mm256_blendv_epi8(_mm256_and_si256(state, all(kRootMask)),
                                         _mm256_and_si256(step, all(0xFFFF)), escaped);
    store_narrowed(lanes.states + first, _mm256_or_si256(table, block));
  }
};

// Coefficients are written a round late, because a store whose address is not yet known holds up the lookups
// behind it.
struct Found {
  Elements slots, values;
};

// One call of decode().
struct Loop {
  Half (&halves)[2];
  Elements (&index)[2];
  Found (&found)[kStepsPerRound][2];
  const Vec transitions;
  const Step* const steps;
  const uint8_t* const input;
  int16_t* const coefficients;
  uint32_t done = 0;

  TENSORYARD_AVX2_INLINE void write(int s, int h) {
#pragma GCC unroll 8
    for (int i = 0; i < kWidth; ++i) coefficients[found[s][h].slots.at[i]] = found[s][h].values.at[i];
  }

  TENSORYARD_AVX2_INLINE void step_half(int s, int h) {
    Half& half = halves[h];
    const Vec step = gather(steps, index[h]);
    write(s, h);
    half.take(step, transitions);
    found[s][h].values.set(half.value);
    if (s + 1 < kStepsPerRound) {
      half.drop(half.length());
    } else {
      half.refill(input);
      const Vec busy = _mm256_cmpgt_epi32(half.goal, half.latest);
      done |= (_mm256_movemask_ps(_mm256_castsi256_ps(busy)) ^ 0xFF) << h * kWidth;
    }
    index[h].set(half.next_index());
  }

  TENSORYARD_AVX2_INLINE void step_all(int s) {
    step_half(s, 0);
    step_half(s, 1);
    const Vec slots = to_slots(join(halves[0].number, _mm256_slli_epi32(halves[1].number, 16)));
    found[s][0].slots.set(join(slots, halves[0].number));
    found[s][1].slots.set(join(_mm256_srli_epi32(slots, 16), halves[1].number));
  }
};

}  // namespace

// The arrays are apart from the Loop so that the barrier in Elements leaves the rest in registers.
TENSORYARD_AVX2 uint32_t Codes::decode(Lanes& lanes) const {
  static_assert(kStepsPerRound == 3 && kStepsPerRound - 1 <= Lanes::kSurplusSteps);
  Half halves[2];
  Elements index[2];
  Found found[kStepsPerRound][2];
  Loop loop{halves, index, found, load(transitions), huffman.steps, lanes.input, lanes.coefficients};
  halves[0].open(lanes, 0);
  halves[1].open(lanes, kWidth);
  index[0].set(halves[0].next_index());
  index[1].set(halves[1].next_index());
  do {
    loop.step_all(0);
    loop.step_all(1);
    loop.step_all(2);
  } while (loop.done == 0);
  for (int s = 0; s < kStepsPerRound; ++s) loop.write(s, 0), loop.write(s, 1);
  halves[0].close(lanes, 0);
  halves[1].close(lanes, kWidth);
  return loop.done;
}

}  // namespace tensoryard::avx2::jpeg
