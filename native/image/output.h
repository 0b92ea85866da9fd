// From a finished canvas to the numbers of the batch.
#pragma once

#include "picture.h"

namespace tensoryard::image {

void look_up(const uint8_t* pixels, int64_t count, const Lookup& lookup, uint8_t* out);

// A kEraseOutput or kNoise step, on what look_up() wrote.
void erase_output(const Step& step, const Job& job);

}  // namespace tensoryard::image
