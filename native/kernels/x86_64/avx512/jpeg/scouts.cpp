#include "image/jpeg/scouts.h"

#include "lane_vector.h"

namespace tensoryard::avx512::jpeg {
namespace {

// Those of `scouts` that are in the middle of an MCU.
TENSORYARD_AVX512_INLINE Mask within_mcu(const Place& place, Mask scouts) {
  const Words offset = place.next | (place.block ^ all<SmallTable::key(0)>);
  return _mm512_mask_test_epi16_mask(scouts, Vec(offset), Vec(all<kBlockSize - 1>));
}

// The scouts that have not reached their end.
TENSORYARD_AVX512_INLINE Mask inside(const LaneVector& vector, const Survey& survey) {
  return _mm512_kunpackw(_mm512_cmplt_epu32_mask(vector.positions[1], load(survey.ends + kLanes / 2)),
                         _mm512_cmplt_epu32_mask(vector.positions[0], load(survey.ends)));
}

// The members of a Note, for each scout.
struct Tally {
  Words dc_sum, faults, last_dcs[2];

  TENSORYARD_AVX512_INLINE void add_dc(Words value, Mask scouts) {
    dc_sum = select(scouts, dc_sum + value, dc_sum);
    last_dcs[0] = select(scouts, last_dcs[1], last_dcs[0]);
    last_dcs[1] = select(scouts, value, last_dcs[1]);
  }

  TENSORYARD_AVX512_INLINE void note(Mask scouts, const LaneVector& vector, Survey& survey) const {
    uint32_t positions[kLanes];
    uint16_t members[4][kLanes];
    for (int h = 0; h < 2; ++h) store_in_halves(positions + h * kLanes / 2, vector.positions[h]);
    store_in_halves(members[0], Vec(dc_sum)), store_in_halves(members[1], Vec(faults));
    store_in_halves(members[2], Vec(last_dcs[0])), store_in_halves(members[3], Vec(last_dcs[1]));
    for (; scouts != 0; scouts &= scouts - 1) {
      const int i = std::countr_zero(scouts);
      survey.add(i, {positions[i], members[0][i], members[1][i], {members[2][i], members[3][i]}});
    }
  }
};

}  // namespace

// A scout that ends an MCU waits for the end of the round, when notes are taken.
TENSORYARD_AVX512 void Codes::scout(Survey& survey) const {
  LaneVector vector;
  for (int h = 0; h < 2; ++h) vector.positions[h] = load(survey.starts + h * kLanes / 2);
  vector.kept = {all<0>, all<0>, all<SmallTable::key(0)>};
  vector.going = inside(vector, survey);
  vector.start_round(*this, survey.input);
  Tally tally{};
  while (vector.going != 0 && survey.room > 0) {
    Words soundness = all<1>;
#pragma GCC unroll 1
    for (int s = 0; s < kStepsPerRound; ++s) {
      const Place before = vector.kept;
      const Found found = vector.step(*this);
      tally.add_dc(found.value, before.starts_block(vector.going));
      soundness = select(vector.going, min(soundness, found.soundness), soundness);
      vector.going = within_mcu(vector.kept, vector.going);
    }
    vector.end_round();
    vector.going = inside(vector, survey);
    vector.kept.next = vector.kept.next % kBlockSize;
    tally.faults += 1 - soundness;
    vector.start_round(*this, survey.input);  // Its loads go on while the notes are taken.
    tally.note(vector.going & ~within_mcu(vector.kept, vector.going), vector, survey);
  }
}

}  // namespace tensoryard::avx512::jpeg
