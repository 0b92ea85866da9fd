// Instance masks: a plane of bools for each object of an image.
//
// Stored, they are four little-endian uint32 (version 1, objects, height, width) and then each object: the
// number of its runs, and the runs. These are of 0s and 1s in turn, row after row, without the last 0s. Each
// is written as its difference from the run two before, which is small because one row is like the next.
// Numbers are LEB128, and differences are zigzagged first.
#pragma once

#include <vector>

#include "picture.h"

namespace tensoryard::image {

// From bytes of 0 and 1.
std::vector<uint8_t> encode_instances(const uint8_t* masks, int64_t objects, Size size);

// The source and the job have been checked. The target holds zeros, of which most are never touched.
void render_instances(const Source& source, const Job& job, Scratch& scratch);

}  // namespace tensoryard::image
