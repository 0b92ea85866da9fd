#include "image/jpeg/scouts.h"

#include "lane_vector.h"

namespace tensoryard::avx2::jpeg {
namespace {

// Eight scouts after a step in which some have ended an MCU. Each step writes one, and keeps it only then,
// since a branch would be mispredicted for every MCU.
struct Snapshot {
  alignas(Vec) uint32_t positions[kWidth];
  uint16_t sums_and_faults[kWidth][2], last_dcs[kWidth][2];
  uint32_t scouts;  // A bit for each that has.

  void add_to(Survey& survey) const {
    for (uint32_t left = scouts; left != 0; left &= left - 1) {
      const int scout = std::countr_zero(left), i = scout % kWidth;
      survey.add(
          scout,
          {positions[i], sums_and_faults[i][0], sums_and_faults[i][1], {last_dcs[i][0], last_dcs[i][1]}});
    }
  }
};

struct Half : LaneVector {
  Vec sums_and_faults, last_dcs;
  Vec end;  // Where the scout then stays.

  TENSORYARD_AVX2_INLINE bool is_done() const {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(position, end)) == -1;
  }
};

struct Loop {
  const Step* const steps;
  const uint8_t* const input;
  const Vec transitions;

  template <int kHalf>
  TENSORYARD_AVX2_INLINE void take_step(Half& half, Elements& index, bool refills, Snapshot*& next) const {
    const Vec starts_block = _mm256_cmpeq_epi32(half.latest, all(kBlockSize - 1));
    half.take(gather(steps, index), transitions);
    half.latest = _mm256_and_si256(half.latest, all(kBlockSize - 1));

    const Vec is_dc = _mm256_andnot_si256(half.escaped, starts_block);
    const Vec fault = _mm256_cmpeq_epi32(
        _mm256_and_si256(_mm256_add_epi32(half.excess, all(-1)), all(-kBlockSize)), all(0));
    half.sums_and_faults =
        _mm256_add_epi16(half.sums_and_faults, join(_mm256_and_si256(half.value, is_dc), fault));
    const Vec shifted = join(_mm256_srli_epi32(half.last_dcs, 16), _mm256_slli_epi32(half.value, 16));
    half.last_dcs = _mm256_blendv_epi8(half.last_dcs, shifted, is_dc);

    const Vec ended = _mm256_andnot_si256(
        half.escaped, _mm256_cmpeq_epi32(_mm256_and_si256(half.state, all(0xFF << kStateShift)), all(0)));
    const Vec inside = _mm256_cmpgt_epi32(half.end, half.position);
    const uint32_t scouts = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_and_si256(ended, inside)));
    store(next->positions, half.position);
    store(next->sums_and_faults, half.sums_and_faults);
    store(next->last_dcs, half.last_dcs);
    next->scouts = scouts << kHalf * kWidth;
    next += scouts != 0;

    if (refills) {
      half.position = _mm256_min_epi32(half.position, half.end);
      half.refill(input);
    } else {
      half.drop(half.length());
    }
    index.set(half.next_index());
  }
};

}  // namespace

TENSORYARD_AVX2 void Codes::scout(Survey& survey) const {
  const Loop loop{huffman.steps, survey.input, load(transitions)};
  Half halves[2] = {};
  Elements index[2];
  for (int h = 0; h < 2; ++h) {
    halves[h].position = load(survey.starts + h * kWidth), halves[h].end = load(survey.ends + h * kWidth);
    halves[h].latest = all(kBlockSize - 1);
    halves[h].refill(survey.input);
    index[h].set(halves[h].next_index());
  }
  constexpr int kBatch = 64;
  Snapshot snapshots[kBatch + 2 * kStepsPerRound];
  for (bool done = false; !done && survey.room > 0;) {
    Snapshot* next = snapshots;
    while (!done && next < snapshots + kBatch) {
#pragma GCC unroll 3
      for (int s = 1; s <= kStepsPerRound; ++s) {
        loop.take_step<0>(halves[0], index[0], s == kStepsPerRound, next);
        loop.take_step<1>(halves[1], index[1], s == kStepsPerRound, next);
      }
      done = halves[0].is_done() && halves[1].is_done();
    }
    for (const Snapshot& snapshot : std::span(snapshots, next)) snapshot.add_to(survey);
  }
}

}  // namespace tensoryard::avx2::jpeg
