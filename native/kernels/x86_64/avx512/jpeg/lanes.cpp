#include <algorithm>

#include "lane_vector.h"

namespace tensoryard::avx512::jpeg {
namespace {

// A return costs more than keeping a few lanes waiting.
constexpr int kLanesPerReturn = 4;

// The coefficients of a round. They are written during the next, whose steps leave the CPU time for it.
struct Round {
  alignas(Vec) uint16_t slots[kStepsPerRound][kLanes];
  int16_t values[kStepsPerRound][kLanes];

  TENSORYARD_AVX512_INLINE void write(const Lanes& lanes, int begin, int end) const {
    for (int lane = begin; lane < end; ++lane) {
      int16_t* const coefficients = lanes.coefficients + lane * lanes.stride;
#pragma GCC unroll 16
      for (int s = 0; s < kStepsPerRound; ++s) coefficients[slots[s][lane]] = values[s][lane];
    }
  }
};

}  // namespace

TENSORYARD_AVX512 uint32_t Codes::decode(Lanes& lanes) const {
  LaneVector vector;
  for (int h = 0; h < 2; ++h) vector.positions[h] = load(lanes.positions + h * kLanes / 2);
  vector.kept.next = load_words(lanes.next);
  vector.kept.block = load_words(lanes.states) + SmallTable::key(0);
  const Words goals = load_words(lanes.goals);
  const Mask started = vector.going = less(vector.kept.next, goals);
  const int fewest = std::max(std::popcount(started) - kLanesPerReturn, 0);

  Round rounds[2];
  int count = 0;
  do {
    Round &round = rounds[count % 2], &before = rounds[1 - count % 2];
    vector.start_round(*this, lanes.input);
#pragma GCC unroll 1
    for (int s = 0; s < kStepsPerRound; ++s) {
      const Found found = vector.step(*this);
      const Words slots = Words(_mm512_permutexvar_epi8(Vec(found.number), load(kSlots.data())));
      store_words(round.slots[s],
                  select(vector.going, select(all<kBlockSize - 1>, slots, found.number), Words{}));
      store_words(round.values[s], found.value);
      vector.going = less(vector.kept.next, goals, vector.going);
      if (count > 0) before.write(lanes, s * kLanes / kStepsPerRound, (s + 1) * kLanes / kStepsPerRound);
    }
    vector.end_round();
    vector.going = less(vector.kept.next, goals);
    ++count;
  } while (std::popcount(vector.going) > fewest);
  rounds[1 - count % 2].write(lanes, 0, kLanes);

  for (int h = 0; h < 2; ++h) store(lanes.positions + h * kLanes / 2, vector.positions[h]);
  store_words(lanes.next, vector.kept.next);
  store_words(lanes.states, vector.kept.block - SmallTable::key(0));
  return started & ~vector.going;
}

}  // namespace tensoryard::avx512::jpeg
