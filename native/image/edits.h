// Changes of colour that need no neighbouring pixel.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// The rows of `canvas` follow each other without padding.
void edit_colours(const Step& step, const Surface& canvas);

}  // namespace tensoryard::image
