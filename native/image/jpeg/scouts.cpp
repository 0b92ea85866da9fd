#include "scouts.h"

#include <algorithm>

#include "kernels/table.h"

namespace tensoryard::image::jpeg {

// Each scout goes this far into the next one's part, so that the next is in step by then.
constexpr uint64_t kOverlapBits = 2000;

bool Scouts::pay_for(const Frame& frame) {
  constexpr size_t kLeastBytes = 6000;  // Between restart markers.
  return kernels().lane_codes != nullptr &&
         frame.scan.size() >= kLeastBytes * divide_up(frame.mcu_count(), frame.interval_mcus());
}

Scouts::Scouts(const Frame& frame, const uint8_t* unstuffed, uint64_t bits, Scratch& scratch)
    : survey_{unstuffed, {}, {}, {}, 3 * frame.interval_mcus()}, grey_(frame.component_count == 1) {
  const Scratch::Loan loan(scratch);
  const LaneCodes* const codes = kernels().lane_codes(frame, scratch);
  if (codes == nullptr || bits > INT32_MAX - 2 * kWindowBits) return;
  const int count = codes->lane_count();
  for (int scout = 0; scout < count; ++scout) {
    survey_.starts[scout] = bits * scout / count;
    survey_.ends[scout] = std::min(bits * (scout + 1) / count + kOverlapBits, bits) + 1;
    survey_.notes[scout].reserve(survey_.room / count);
    survey_.notes[scout].push_back({survey_.starts[scout], 0, 0, {}});
  }
  codes->scout(survey_);
}

}  // namespace tensoryard::image::jpeg
