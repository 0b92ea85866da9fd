// The kernels that differ between instruction sets. Each set is a folder under that of its architecture, and
// fills one table. All tables give the same bytes.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "image/picture.h"

namespace tensoryard {

namespace image {
struct Filters;
struct RowStatistics;
struct YuvFrame;

namespace jpeg {
struct Block;
struct BlockRole;
struct Frame;
class LaneCodes;
struct Unstuffed;
}  // namespace jpeg
}  // namespace image

// The header of a kernel's portable version says what it does. One without such a version may be null.
struct Kernels {
  const char* name;
  int vector_bits;  // For run_vectorised().

  // Images.
  void (*resize)(const image::Picture& picture, const image::Filters& full, const image::Filters& chroma,
                 const image::Surface& out, image::Scratch& scratch);
  void (*convert_colours)(const image::Picture& picture, const image::Rect& region, const image::Surface& out,
                          image::Scratch& scratch);
  void (*mirror)(const uint8_t* first, int64_t stride, const image::Surface& out);
  void (*warp_rows)(const image::Surface& wider, const image::Step& step, const image::Surface& out,
                    image::Scratch& scratch);
  void (*edit_colours)(const image::Step& step, const image::Surface& canvas);
  void (*normalise)(const uint8_t* levels, int64_t count, const image::RowStatistics& statistics, float* out);

  // Video.
  void (*yuv_to_rgb)(const image::YuvFrame& frame, uint8_t* out);

  // JPEG. Without lane_codes() and inverse_dct(), libjpeg-turbo decodes every file.
  image::jpeg::Unstuffed (*unstuff)(image::Bytes stuffed, uint8_t* out);
  const image::jpeg::LaneCodes* (*lane_codes)(const image::jpeg::Frame& frame, image::Scratch& scratch);
  void (*inverse_dct)(image::jpeg::Block* blocks, std::span<const image::jpeg::BlockRole> roles, int64_t row,
                      int64_t begin, int64_t end, std::array<int16_t, 3> predictors);

  // Rows. Streaming stores skip the cache, and with it the read of every line that is about to be
  // overwritten. `to` and `bytes` are whole lines, and other threads see them after finish_streaming().
  void (*stream_lines)(uint8_t* to, const uint8_t* from, size_t bytes);
  // Row index[i] of a table becomes the i-th row at `to`.
  void (*stream_rows)(uint8_t* to, uintptr_t table, size_t stride, std::span<const int64_t> index,
                      size_t bytes);
  void (*finish_streaming)();
};

// The table of the best set that this CPU has.
const Kernels& kernels();

// For tests: the names of the sets that this CPU has, from "portable" to the best, and a way to choose one.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

// A set adds itself by defining one of these. Its table starts as that of `base`, which it must not lack.
struct InstructionSet {
  InstructionSet(const char* name, const char* base, bool (*is_supported)(), void (*fill)(Kernels&));
};

}  // namespace tensoryard
