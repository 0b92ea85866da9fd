// Changes of colour that need no neighbouring pixel.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// The rows of `canvas` follow each other without padding.
void edit_colours_portable(const Step& step, const Surface& canvas);

// Autocontrast or equalize.
void spread_levels(Edit edit, const Surface& canvas);

}  // namespace tensoryard::image
