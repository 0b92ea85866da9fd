// The seek index: where in a scan decoding can start. docs/reference/jpeg.md specifies its bytes.
//
// A scan has no landmarks, and each DC coefficient is stored as a difference from the one before. So for
// every `stride`-th MCU the index keeps the position of its first bit and the DC values that precede it.
#pragma once

#include <vector>

#include "../scratch.h"
#include "markers.h"

namespace tensoryard::image::jpeg {

// Blocks from one point to the next. A block has at least two bits, so 800 always pay for a point.
constexpr int kMaxStrideBlocks = 1020;

struct SeekPoint {
  int64_t bit;  // From the start of the scan, stuffed bytes and markers included.
  Predictors predictors;
};

// Walks the whole scan. Empty if no index fits the file's size, or if anything in the scan is out of order.
std::vector<uint8_t> build_index(const Frame& frame, size_t file_size, Scratch& scratch);

// The same for one decode, so of any size. Empty too where libjpeg would be faster without it.
std::vector<uint8_t> build_passing_index(const Frame& frame, Scratch& scratch);

// A view of stored bytes. They are not trusted: what does not fit the frame is an std::invalid_argument.
class SeekIndex {
 public:
  // False for no bytes, and for a later version's.
  static bool is_readable(Bytes bytes);

  SeekIndex(Bytes bytes, const Frame& frame);

  int64_t stride() const { return stride_; }

  // The point before MCU number * stride(). The one after the last such MCU is the end of the scan.
  SeekPoint point(int64_t number) const;
  void prefetch(int64_t number) const;

 private:
  Bytes entries_;
  int64_t stride_, scan_bits_;
};

[[noreturn]] void reject_index();

}  // namespace tensoryard::image::jpeg
