#include "entries.h"
#include "jpeg/entries.h"

namespace tensoryard::avx512 {
namespace {

bool is_supported() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
         __builtin_cpu_supports("avx512vnni");
}

void fill(Kernels& table) {
  table.vector_bits = 512;
  table.resize = resize;
  table.warp_rows = warp_rows;
  table.edit_colours = edit_colours;
  table.normalise = normalise;

  table.unstuff = jpeg::unstuff;
  table.lane_codes = jpeg::lane_codes;
  table.inverse_dct = jpeg::inverse_dct;
}

const InstructionSet set("AVX-512", "AVX2", is_supported, fill);

}  // namespace
}  // namespace tensoryard::avx512
