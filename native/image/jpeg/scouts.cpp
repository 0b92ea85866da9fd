#include "scouts.h"

#include "../kernels.h"
#include "bits.h"

#ifdef TENSORYARD_AVX2
#include "lane_vector.h"
#endif

namespace tensoryard::image::jpeg {

bool Scouts::pay_for(const Frame& frame) {
  constexpr size_t kLeastBytes = 6000;
  return use_avx2() && frame.restart_interval == 0 && frame.scan.size() >= kLeastBytes;
}

#ifdef TENSORYARD_AVX2
struct Scouts::Loop {
  static constexpr int kStepsPerRound = kWindowBits / kMaxStepBits;

  // Each scout goes this far into the next one's part, so that the next is in step by then.
  static constexpr uint64_t kOverlapBits = 3000;

  // Eight scouts after a step in which some have ended an MCU. Each step writes one, and keeps it only then,
  // since a branch would be mispredicted for every MCU.
  struct Entry {
    alignas(Vec) uint32_t positions[kWidth], y_and_cb[kWidth], cr_and_faults[kWidth];
    uint32_t scouts;  // A bit for each that has.
  };
  static constexpr int kEntries = 64;

  struct Half : LaneVector {
    Vec y_and_cb, cr_and_faults;
    Vec beyond;  // The first bit after the scout's part, where it then stays.
  };

  const Step* const steps;
  const uint8_t* const input;
  uint8_t transitions[32];
  uint32_t first_state, luma_blocks;

  template <int kHalf>
  TENSORYARD_AVX2_INLINE void take_step(Half& half, Elements& index, bool refills, Entry*& entry) const {
    Vec step = gather(steps, index);
    // Bits that are no symbol take none, but a scout has to get past them.
    const Vec no_symbol = _mm256_cmpeq_epi32(_mm256_srli_epi32(step, 24), all(0));
    step = _mm256_or_si256(step, _mm256_and_si256(no_symbol, all(1 << 24)));
    const Vec before = half.latest,
              block = _mm256_and_si256(_mm256_srli_epi32(half.state, kStateShift), all(7));
    half.take(step, load(transitions));

    const Vec is_dc = _mm256_cmpeq_epi32(before, all(kBlockSize - 1));
    const Vec dc = _mm256_and_si256(half.value, is_dc);
    const Vec is_y = _mm256_cmpgt_epi32(all(luma_blocks), block),
              is_cb = _mm256_cmpeq_epi32(block, all(luma_blocks));
    half.y_and_cb = _mm256_add_epi16(
        half.y_and_cb, _mm256_and_si256(join(dc, _mm256_slli_epi32(dc, 16)), join(is_y, is_cb)));
    const Vec overruns =
        _mm256_andnot_si256(_mm256_cmpeq_epi32(half.advance(), all(Step::kEndOfBlock)),
                            _mm256_cmpgt_epi32(_mm256_add_epi32(before, half.advance()), half.latest));
    half.cr_and_faults = _mm256_add_epi16(
        half.cr_and_faults,
        join(_mm256_andnot_si256(_mm256_or_si256(is_y, is_cb), dc), _mm256_or_si256(no_symbol, overruns)));
    half.latest = _mm256_and_si256(half.latest, all(kBlockSize - 1));

    const Vec ended = _mm256_andnot_si256(
        half.escaped,
        _mm256_cmpeq_epi32(_mm256_and_si256(half.state, all(0xFF << kStateShift)), all(first_state)));
    const Vec inside = _mm256_cmpgt_epi32(half.beyond, half.position);
    const uint32_t scouts = _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_and_si256(ended, inside)));
    store(entry->positions, half.position);
    store(entry->y_and_cb, half.y_and_cb);
    store(entry->cr_and_faults, half.cr_and_faults);
    entry->scouts = scouts << kHalf * kWidth;
    entry += scouts != 0;

    if (refills) {
      half.position = _mm256_min_epi32(half.position, half.beyond);
      half.refill(input);
    } else {
      half.drop(half.length());
    }
    index.set(half.next_index());
  }

  TENSORYARD_AVX2_INLINE static bool is_done(const Half& half) {
    return _mm256_movemask_epi8(_mm256_cmpeq_epi32(half.position, half.beyond)) == -1;
  }

  // Stops early if the notes come to more than `most`, as nonsense can make them.
  TENSORYARD_AVX2 void run(uint64_t bits, int64_t most, std::vector<Note> (&notes)[kCount]) const {
    uint32_t starts[kCount], ends[kCount];
    for (int scout = 0; scout < kCount; ++scout) {
      starts[scout] = bits * scout / kCount;
      ends[scout] = std::min(bits * (scout + 1) / kCount + kOverlapBits, bits) + 1;
      notes[scout].reserve(most / kCount);
      notes[scout].push_back({starts[scout], {}, 0});
    }
    Half halves[2] = {};
    Elements index[2];
    for (int h = 0; h < 2; ++h) {
      halves[h].position = load(starts + h * kWidth), halves[h].beyond = load(ends + h * kWidth);
      halves[h].latest = all(kBlockSize - 1), halves[h].state = all(first_state);
      halves[h].refill(input);
      index[h].set(halves[h].next_index());
    }
    Entry entries[kEntries + 2 * kStepsPerRound];
    for (bool done = false; !done && most > 0;) {
      Entry* end = entries;
      while (!done && end < entries + kEntries) {
#pragma GCC unroll 3
        for (int s = 1; s <= kStepsPerRound; ++s) {
          take_step<0>(halves[0], index[0], s == kStepsPerRound, end);
          take_step<1>(halves[1], index[1], s == kStepsPerRound, end);
        }
        done = is_done(halves[0]) && is_done(halves[1]);
      }
      for (const Entry* entry = entries; entry < end; ++entry) {
        for (uint32_t left = entry->scouts; left != 0; left &= left - 1, --most) {
          const int scout = std::countr_zero(left), lane = scout % kWidth;
          const uint32_t first = entry->y_and_cb[lane], second = entry->cr_and_faults[lane];
          notes[scout].push_back({entry->positions[lane],
                                  {uint16_t(first), uint16_t(first >> 16), uint16_t(second)},
                                  uint16_t(second >> 16)});
        }
      }
    }
  }
};

Scouts::Scouts(const Frame& frame, const HuffmanTables& huffman, const uint8_t* unstuffed, uint64_t bits) {
  if (bits > INT32_MAX - 2 * kWindowBits) return;
  Loop loop{huffman.steps, unstuffed, {}, 0, static_cast<uint32_t>(frame.luma_blocks())};
  loop.first_state = make_transitions(frame, huffman, loop.transitions);
  loop.run(bits, 3 * frame.mcu_count(), notes_);
}
#else
Scouts::Scouts(const Frame&, const HuffmanTables&, const uint8_t*, uint64_t) {}
#endif

bool Scouts::skip_mcu(uint64_t& position, Predictors& predictors) {
  for (; scout_ < kCount; ++scout_, note_ = 0) {
    const std::vector<Note>& notes = notes_[scout_];
    while (note_ + 1 < notes.size() && notes[note_].position < position) ++note_;
    if (note_ + 1 >= notes.size()) continue;
    const Note &start = notes[note_], &end = notes[note_ + 1];
    if (start.position != position || start.faults != end.faults) return false;
    position = end.position;
    for (int c = 0; c < kMaxComponents; ++c) predictors[c] += end.dc_sums[c] - start.dc_sums[c];
    return true;
  }
  return false;
}

}  // namespace tensoryard::image::jpeg
