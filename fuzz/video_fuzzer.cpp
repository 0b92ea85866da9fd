// A libFuzzer target for yuv_to_rgb(). Besides what the sanitizers catch, it checks that all instruction
// sets agree, and are within a level of the formula.
#include <algorithm>
#include <cmath>

#include "choices.h"
#include "image/yuv.h"
#include "kernels/table.h"

using namespace tensoryard;
using namespace tensoryard::image;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  Choices choose({data, size});
  const int64_t width = choose.between(1, 100), height = choose.between(1, 5);
  YuvFrame frame{};
  frame.width = width;
  frame.height = height;
  frame.is_half_wide = choose.between(0, 1);
  frame.is_half_high = choose.between(0, 1);
  frame.red_weight = choose.between(0, 300) / 1000.0;
  frame.blue_weight = choose.between(0, 300) / 1000.0;
  frame.is_full_range = choose.between(0, 1);
  Buffer planes[3];
  const auto plane = [&](Buffer& bytes, int64_t across, int64_t down) {
    const int64_t stride = across + choose.between(0, 9);
    bytes.resize((down - 1) * stride + across);
    for (uint8_t& byte : bytes) byte = choose.between(0, 255);
    return YuvFrame::Plane{bytes.data(), stride};
  };
  frame.y = plane(planes[0], width, height);
  frame.u = plane(planes[1], frame.chroma_width(), frame.chroma_height());
  frame.v = plane(planes[2], frame.chroma_width(), frame.chroma_height());
  Buffer portable(width * height * 3), fast(portable);
  use_instruction_set("portable");
  yuv_to_rgb(frame, portable.data());
  for (const std::string& set : instruction_sets()) {
    use_instruction_set(set);
    yuv_to_rgb(frame, fast.data());
    check(portable == fast, "the instruction sets agree");
  }

  const int64_t x = choose.between(0, width - 1), y = choose.between(0, height - 1);
  const auto chroma = [&](YuvFrame::Plane of) {
    const double level = of.row(frame.is_half_high ? y / 2 : y)[frame.is_half_wide ? x / 2 : x];
    return (level - 128) * (frame.is_full_range ? 1 : 255.0 / 224);
  };
  const double stored = frame.y.row(y)[x];
  const double luma = frame.is_full_range ? stored : (stored - 16) * 255.0 / 219;
  const double red = luma + 2 * (1 - frame.red_weight) * chroma(frame.v);
  const double blue = luma + 2 * (1 - frame.blue_weight) * chroma(frame.u);
  const double green =
      (luma - frame.red_weight * red - frame.blue_weight * blue) / (1 - frame.red_weight - frame.blue_weight);
  const uint8_t* level = &fast[(y * width + x) * 3];
  for (const double exact : {red, green, blue}) {
    check(std::abs(*level++ - std::clamp(exact, 0.0, 255.0)) < 1, "a level is that of the formula");
  }
  return 0;
}
