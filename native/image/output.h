// From a finished canvas to the numbers of the batch.
#pragma once

#include "picture.h"

namespace tensoryard::image {

// Writes a canvas without padding to the job's target, and runs the steps that follow the lookup.
void write_output(const Surface& canvas, const Job& job, Steps after_lookup, Scratch& scratch);

}  // namespace tensoryard::image
