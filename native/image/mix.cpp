#include "mix.h"

#include <algorithm>
#include <type_traits>

#include "checks.h"
#include "kernels.h"
#include "numbers.h"

namespace tensoryard::image {
namespace {

template <typename Number>
void blend(uint8_t* first, uint8_t* second, int64_t bytes, double weight) {
  using Exact = std::conditional_t<std::is_same_v<Number, double>, double, float>;
  run_vectorised([=] {
    Number* __restrict const a = reinterpret_cast<Number*>(first);
    Number* __restrict const b = reinterpret_cast<Number*>(second);
    const Exact own = weight, other = 1 - weight, rounding = std::is_integral_v<Number> ? 0.5 : -0.0;
    for (int64_t i = 0, count = bytes / sizeof(Number); i < count; ++i) {
      const Exact x = a[i], y = b[i];
      a[i] = static_cast<Number>(own * x + other * y + rounding);
      b[i] = static_cast<Number>(own * y + other * x + rounding);
    }
  });
}

}  // namespace

void mix_pair(uint8_t* first, uint8_t* second, const BatchLayout& layout, double weight, const Rect& box) {
  require(weight >= 0 && weight <= 1, "a weight is not between 0 and 1");
  require(is_inside(box, layout.size), "a box is outside the image");
  if (weight != 1 && layout.type == NumberType::kUint8) {
    blend<uint8_t>(first, second, layout.image_bytes(), weight);
  } else if (weight != 1) {
    with_float_type(layout.type,
                    [&]<typename Number>() { blend<Number>(first, second, layout.image_bytes(), weight); });
  }
  run_vectorised([=] {
    for (int64_t plane = 0; plane < layout.planes; ++plane) {
      for (int64_t y = box.top; y < box.top + box.height; ++y) {
        const int64_t start =
            ((plane * layout.size.height + y) * layout.size.width + box.left) * layout.pixel_bytes;
        std::swap_ranges(first + start, first + start + box.width * layout.pixel_bytes, second + start);
      }
    }
  });
}

}  // namespace tensoryard::image
