// Steps that only choose pixels and never blend them. They serve masks as well as RGB images.
#pragma once

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels.h"
#include "picture.h"
#include "walk.h"

namespace tensoryard::image {

// Pixels of any type, which are not always aligned.
template <typename Pixel>
struct Grid {
  const uint8_t* data;
  Size size;
  int64_t step = sizeof(Pixel), stride = size.width * step;  // In bytes. Either may be negative.

  Pixel at(int64_t x, int64_t y) const {
    Pixel pixel;
    std::memcpy(&pixel, data + y * stride + x * step, sizeof pixel);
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
    const auto skips = [](int32_t x, int32_t next) { return next != x + 1; };
    const bool dense = source.step == sizeof(In) && begin < end &&
                       std::adjacent_find(columns + begin, columns + end, skips) == columns + end;
    for (size_t y = 0; y < rows_.size(); ++y, out += width) {
      if (y > 0 && rows_[y] == rows_[y - 1]) {
        std::copy_n(out - width, width, out);
      } else if (rows_[y] == kOutside) {
        std::fill_n(out, width, fill);
      } else {
        const Grid<In> row{source.data + rows_[y] * source.stride, {}, source.step};
        std::fill_n(out, begin, fill);
        if (dense) {
          convert_run<In>(row.data + columns[begin] * sizeof(In), end - begin, out + begin);
        } else {
#pragma GCC unroll 8
          for (int64_t x = begin; x < end; ++x) out[x] = static_cast<Out>(row.at(columns[x], 0));
        }
        for (int64_t x = end; x < width; ++x) {
          out[x] = columns[x] == kOutside ? fill : static_cast<Out>(row.at(columns[x], 0));
        }
      }
    }
  }

 private:
  template <typename In, typename Out>
  static void convert_run(const uint8_t* first, int64_t count, Out* out) {
    run_vectorised([=] {
      const Grid<In> run{first, {}};
      Out* __restrict const converted = out;
      for (int64_t x = 0, length = count; x < length; ++x) converted[x] = static_cast<Out>(run.at(x, 0));
    });
  }

  std::vector<int32_t> columns_, rows_;
};

template <typename Pixel>
void warp_nearest(const Grid<Pixel> source, const Step& step, Pixel fill, Pixel* out) {
  const Size size = step.rect.size();
  // Pillow has 16 bits too where they are enough, and so breaks ties in the same way.
  const int bits = std::max(size.width, size.height) < 1 << 15 ? 16 : 32;
  with_walk(step, bits, [=](const auto walk) {
    Pixel* pixel = out;
    for (int64_t row = 0; row < size.height; ++row) {
      walk.along(row, size.width, [&](int64_t x, int64_t y) {
        const bool inside = static_cast<uint64_t>(x >> bits) < static_cast<uint64_t>(source.size.width) &&
                            static_cast<uint64_t>(y >> bits) < static_cast<uint64_t>(source.size.height);
        *pixel++ = inside ? source.at(x >> bits, y >> bits) : fill;
      });
    }
  });
}

}  // namespace tensoryard::image
