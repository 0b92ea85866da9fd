// The numbers in a job are not trusted. Kernels rely on what is checked here.
#pragma once

#include <stdexcept>

#include "job.h"

namespace tensoryard::image {

inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

int64_t pixel_bytes_of(const Source& source);  // When raw, in all its planes.

bool is_inside(const Rect& rect, Size size);

// Each throws std::invalid_argument.
void check_source(const Source& source);
Size check_steps(Steps steps, Size size);  // Returns the size after them.
void check_job(const Job& job, const Source& source);
void check_target(const Target& target, Size size, int64_t pixel_bytes);
void check_pixel_count(Size size);  // For an image that is about to be held whole.

}  // namespace tensoryard::image
