#pragma once

#include "avx2/target.h"
#include "kernels/table.h"

namespace tensoryard {

template <typename Loops>
void run_vectorised(const Loops& loops) {
  if (kernels().vector_bits >= 256) return avx2::run_inlined(loops);
  loops();
}

}  // namespace tensoryard
