// Which source each sample of a mixture comes from. It is a stored format: see mixture/_blend.py.
#include "binding.h"

namespace tensoryard {
namespace {

// Of the first `count` samples that reach a fork, how many go left. `share` counts in units of 2^-63.
uint64_t going_left(uint64_t count, uint64_t share) {
  return (static_cast<unsigned __int128>(count) * share + (uint64_t{1} << 62)) >> 63;
}

void descend(const Vector<const uint64_t>& shares, const Vector<const int64_t>& numbers,
             const Vector<int64_t>& sources, const Vector<int64_t>& earlier) {
  for (size_t i = 0; i < numbers.size(); ++i) {
    uint64_t number = numbers(i);
    size_t first = 0, stop = shares.size();
    while (stop - first > 1) {
      const size_t middle = (first + stop) / 2;
      const uint64_t left = going_left(number, shares(middle));
      const uint64_t goes_right = going_left(number + 1, shares(middle)) == left;
      // Arithmetic in place of branches, which could not be predicted.
      number = left + goes_right * (number - 2 * left);
      first += goes_right * (middle - first);
      stop = middle + goes_right * (stop - middle);
    }
    sources(i) = first;
    earlier(i) = number;
  }
}

void bind(nb::module_ module) { module.def("descend", &descend, WithoutGil()); }

const Submodule submodule("blend", bind);

}  // namespace
}  // namespace tensoryard
