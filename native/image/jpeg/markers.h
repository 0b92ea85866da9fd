// The segments before a JPEG's scan (ITU-T T.81, annex B), for the kinds of file that get a seek index.
//
// A scan is a sequence of MCUs, left to right and top to bottom. An MCU holds the 8 x 8 blocks that cover
// one patch of the image: one, two or four of luma and then, unless the image is grey, one each of Cb and Cr.
#pragma once

#include <array>
#include <optional>

#include "../picture.h"

namespace tensoryard::image::jpeg {

constexpr int kBlockSide = 8;
constexpr int kBlockSize = kBlockSide * kBlockSide;
constexpr int kMaxComponents = 3;
constexpr int kMaxMcuBlocks = 6;
constexpr int kMaxCodeLength = 16;

constexpr uint8_t kMarkerPrefix = 0xFF;
constexpr uint8_t kFirstRestartMarker = 0xD0;
constexpr int kRestartMarkers = 8;  // They are used in turn.

// A Huffman code as stored. It is known to be a prefix code in which no word is all ones.
struct HuffmanCode {
  const uint8_t* counts = nullptr;   // Of the words of each length from 1 to kMaxCodeLength.
  const uint8_t* symbols = nullptr;  // In the order of their words.

  bool operator==(const HuffmanCode&) const = default;
};

using Quantisers = std::array<uint16_t, kBlockSize>;  // In zigzag order.

using Predictors = std::array<int16_t, kMaxComponents>;  // The latest DC value of each component.

struct Component {
  int across, down;  // Blocks in an MCU.
  Quantisers quantisers;
  HuffmanCode dc, ac;
};

// Points into the file's bytes.
struct Frame {
  Size size;
  int component_count;  // 1 for grey, 3 for YCbCr.
  Component components[kMaxComponents];
  int64_t restart_interval;  // MCUs between restart markers; 0 if there are none.
  Bytes scan;                // From the first entropy-coded byte to the end of the file.

  int mcu_width() const { return components[0].across * kBlockSide; }
  int mcu_height() const { return components[0].down * kBlockSide; }
  int64_t mcus_per_row() const { return divide_up(size.width, mcu_width()); }
  int64_t mcu_count() const { return mcus_per_row() * divide_up(size.height, mcu_height()); }
  int64_t interval_mcus() const { return restart_interval > 0 ? restart_interval : mcu_count(); }
  int luma_blocks() const { return components[0].across * components[0].down; }
  int blocks_per_mcu() const { return luma_blocks() + component_count - 1; }
  int component_of(int block) const { return block < luma_blocks() ? 0 : block - luma_blocks() + 1; }
};

bool is_jpeg(Bytes file);

Size frame_size(Bytes file);  // Of any kind of JPEG. 0 x 0 for another file.

// Nothing unless the file is a sequential 8-bit Huffman JPEG, in grey or YCbCr 4:4:4, 4:2:2 or 4:2:0, with
// one scan. Whether any other file is sound is for libjpeg to say.
std::optional<Frame> read_frame(Bytes file);

}  // namespace tensoryard::image::jpeg
