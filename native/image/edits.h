// Erasing and colour jitter.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// The rows of `canvas` follow each other without padding.
void apply(const Step& step, const Surface& canvas);

}  // namespace tensoryard::image
