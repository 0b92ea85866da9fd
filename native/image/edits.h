// Erasing and colour jitter.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// The rows of `canvas` follow each other without padding.
void apply(const Edit& edit, const Surface& canvas);

}  // namespace tensoryard::image
