#pragma once

#include "kernels/x86_64/avx2/vectors.h"

namespace tensoryard::image::jpeg {
using namespace avx2;
}
