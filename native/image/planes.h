// Images of any number of planes and any type of number: native pixels, depth maps and masks.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// The source and the jobs have been checked.
void render_planes(const Source& source, std::span<const Job> jobs, Scratch& scratch);

}  // namespace tensoryard::image
