// run_vectorised(loops) runs plain C++ loops, compiled for the vectors that this CPU has.
#pragma once

#ifdef __x86_64__
#include "x86_64/vectorised.h"
#else
#include "table.h"  // As x86-64 has it, so that a file which builds there builds here.

namespace tensoryard {

// Every 64-bit Arm has the vectors that its compilers use.
template <typename Loops>
void run_vectorised(const Loops& loops) {
  loops();
}

}  // namespace tensoryard
#endif
