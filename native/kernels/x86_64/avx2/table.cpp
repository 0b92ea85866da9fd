#include "entries.h"
#include "jpeg/entries.h"

namespace tensoryard::avx2 {
namespace {

bool is_supported() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

void fill(Kernels& table) {
  table.vector_bits = 256;
  table.resize = resize;
  table.convert_colours = convert_colours;
  table.mirror = mirror;
  table.warp_rows = warp_rows;
  table.edit_colours = edit_colours;
  table.normalise = normalise;

  table.yuv_to_rgb = avx2::yuv_to_rgb;

  table.unstuff = jpeg::unstuff;
  table.lane_codes = jpeg::lane_codes;
  table.inverse_dct = jpeg::inverse_dct;

  table.stream_lines = stream_lines;
  table.stream_rows = stream_rows;
  table.finish_streaming = finish_streaming;
}

const InstructionSet set("AVX2", "portable", is_supported, fill);

}  // namespace
}  // namespace tensoryard::avx2
