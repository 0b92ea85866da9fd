// What AVX2 puts in its table.
#pragma once

#include "kernels/table.h"

namespace tensoryard::avx2 {

using namespace image;

void resize(const Picture& picture, const Filters& full, const Filters& chroma, const Surface& out,
            Scratch& scratch);
void convert_colours(const Picture& picture, const Rect& region, const Surface& out, Scratch& scratch);
void mirror(const uint8_t* first, int64_t stride, const Surface& out);
void warp_rows(const Surface& wider, const Step& step, const Surface& out, Scratch& scratch);
void edit_colours(const Step& step, const Surface& canvas);
void normalise(const uint8_t* levels, int64_t count, const RowStatistics& statistics, float* out);

void yuv_to_rgb(const YuvFrame& frame, uint8_t* out);

void stream_lines(uint8_t* to, const uint8_t* from, size_t bytes);
void stream_rows(uint8_t* to, uintptr_t table, size_t stride, std::span<const int64_t> index, size_t bytes);
void finish_streaming();

}  // namespace tensoryard::avx2
