// Where in its source each pixel of a warp's result lies. Both walks have along(row, width, visit), which
// calls visit(x, y) for the centre of each pixel of a row, in fixed point.
#pragma once

#include <cmath>

#include "job.h"

namespace tensoryard::image {

struct AffineWalk {
  AffineWalk(const Step& warp, int bits) {
    const auto fixed = [=](double value) -> int64_t { return std::floor(std::ldexp(value, bits) + 0.5); };
    const auto [a, b, c, d, e, f, g, h] = warp.values;
    first_x = fixed(c + a * 0.5 + b * 0.5), first_y = fixed(f + d * 0.5 + e * 0.5);
    x_across = fixed(a), y_across = fixed(d), x_down = fixed(b), y_down = fixed(e);
  }

  template <typename Visit>
  void along(int64_t row, int64_t width, Visit visit) const {
    int64_t x = first_x + row * x_down, y = first_y + row * y_down;
    for (int64_t column = 0; column < width; ++column, x += x_across, y += y_across) visit(x, y);
  }

  int64_t first_x, first_y;
  int64_t x_across, y_across, x_down, y_down;
};

class PerspectiveWalk {
 public:
  PerspectiveWalk(const Step& warp, int bits) : warp_(warp), unit_(std::ldexp(1, bits)) {}

  template <typename Visit>
  void along(int64_t row, int64_t width, Visit visit) const {
    // Near the horizon positions grow without bound, and any that is negative lies outside.
    const auto fixed = [](double value) -> int64_t { return value >= 0 && value < 0x1p62 ? value : -1; };
    const auto [a, b, c, d, e, f, g, h] = warp_.values;
    const double y = row + 0.5;
    for (double x = 0.5; x < width; ++x) {
      const double scale = unit_ / (g * x + (h * y + 1));
      visit(fixed((a * x + (b * y + c)) * scale), fixed((d * x + (e * y + f)) * scale));
    }
  }

 private:
  Step warp_;
  double unit_;
};

// Calls run(walk), with positions of `bits` after the point.
template <typename Run>
void with_walk(const Step& warp, int bits, Run run) {
  warp.is_perspective() ? run(PerspectiveWalk(warp, bits)) : run(AffineWalk(warp, bits));
}

}  // namespace tensoryard::image
