// Steps that only choose pixels and never blend them. They serve masks as well as RGB images.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "picture.h"

namespace tensoryard::image {

// Rows of pixels of any type, without padding, and not always aligned.
template <typename Pixel>
struct Grid {
  const uint8_t* data;
  Size size;

  Pixel at(int64_t x, int64_t y) const {
    Pixel pixel;
    std::memcpy(&pixel, data + (y * size.width + x) * sizeof pixel, sizeof pixel);
    return pixel;
  }
};

// Where `position` lies in an axis of `length` that is padded in this way; kOutside for a constant.
constexpr int32_t kOutside = -1;
int64_t padded_position(int64_t position, int64_t length, Padding padding);

// The column and the row of the source that each column and row of the result shows. Any number of steps
// that keep the axes apart fold into it.
class Selection {
 public:
  explicit Selection(Size source);

  static bool can_fold(const Step& step);
  void fold(const Step& step);

  Size size() const { return {std::ssize(columns_), std::ssize(rows_)}; }
  int64_t rows_needed() const { return std::ranges::max(rows_) + 1; }

  template <typename In, typename Out>
  void draw(const Grid<In>& source, Out fill, Out* out) const {
    const int64_t width = std::ssize(columns_);
    const int32_t* const columns = columns_.data();
    // The first run of columns that need no test, which is nearly always all that are not filled.
    const int64_t begin =
        std::ranges::find_if(columns_, [](int32_t x) { return x != kOutside; }) - columns_.begin();
    const int64_t end = std::find(columns + begin, columns + width, kOutside) - columns;
    for (size_t y = 0; y < rows_.size(); ++y, out += width) {
      if (y > 0 && rows_[y] == rows_[y - 1]) {
        std::copy_n(out - width, width, out);
      } else if (rows_[y] == kOutside) {
        std::fill_n(out, width, fill);
      } else {
        const Grid<In> row{source.data + rows_[y] * source.size.width * sizeof(In), {}};
        std::fill_n(out, begin, fill);
#pragma GCC unroll 8
        for (int64_t x = begin; x < end; ++x) out[x] = static_cast<Out>(row.at(columns[x], 0));
        for (int64_t x = end; x < width; ++x) {
          out[x] = columns[x] == kOutside ? fill : static_cast<Out>(row.at(columns[x], 0));
        }
      }
    }
  }

 private:
  std::vector<int32_t> columns_, rows_;
};

// A warp's matrix in fixed point, to be stepped along the rows of the result.
struct Walk {
  Walk(const Step& warp, int bits);

  int64_t x, y;  // Where the centre of the first pixel lies in the source.
  int64_t x_across, y_across, x_down, y_down;
};

template <typename Pixel>
void warp_nearest(const Grid<Pixel> source, const Step& step, Pixel fill, Pixel* out) {
  const auto [width, height] = step.rect.size();
  // Pillow has 16 bits too where they are enough, and so breaks ties in the same way.
  const int bits = std::max(width, height) < 1 << 15 ? 16 : 32;
  const Walk walk(step, bits);
  for (int64_t row = 0; row < height; ++row) {
    int64_t x = walk.x + row * walk.x_down, y = walk.y + row * walk.y_down;
    for (int64_t column = 0; column < width; ++column, x += walk.x_across, y += walk.y_across) {
      const bool inside = static_cast<uint64_t>(x >> bits) < static_cast<uint64_t>(source.size.width) &&
                          static_cast<uint64_t>(y >> bits) < static_cast<uint64_t>(source.size.height);
      *out++ = inside ? source.at(x >> bits, y >> bits) : fill;
    }
  }
}

}  // namespace tensoryard::image
