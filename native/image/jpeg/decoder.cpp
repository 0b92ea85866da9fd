// The crop's MCUs form a rectangle. Its rows are cut into spans, which start at seek points, and spans are
// cut into runs at restart markers. A lane decodes one run at a time, whose blocks then go straight to the
// planes.
#include "decoder.h"

#include <algorithm>
#include <utility>

#include "../kernels.h"
#include "index.h"
#include "lanes.h"
#include "libjpeg.h"

namespace tensoryard::image::jpeg {
namespace {

constexpr int64_t kCacheLine = 64;

// The MCUs that hold `region`, and its neighbours on axes where chroma is interpolated.
Rect mcus_for(const Frame& frame, const Rect& region) {
  const auto cover = [](int64_t start, int64_t length, int64_t mcu_length, int64_t image_length) {
    const int64_t margin = mcu_length > kBlockSide ? 1 : 0;
    const int64_t first = std::max<int64_t>(start - margin, 0) / mcu_length;
    return std::pair{first, divide_up(std::min(start + length + margin, image_length), mcu_length) - first};
  };
  const auto [left, width] = cover(region.left, region.width, frame.mcu_width(), frame.size.width);
  const auto [top, height] = cover(region.top, region.height, frame.mcu_height(), frame.size.height);
  return {left, top, width, height};
}

// Consecutive MCUs, for one row of the rectangle.
struct Run {
  int64_t row = -1;
  int64_t column = 0, end = 0;  // From the rectangle's left edge, so negative on the way there.
  Predictors predictors = {};
  Bytes bytes;  // Stuffed. They may go on beyond the run.
  int first_bit = 0;
};

// Hands out the runs of a rectangle in order.
class Runs {
 public:
  Runs(const Frame& frame, const SeekIndex& index, const Rect& mcus, int lanes)
      : frame_(frame), index_(index), mcus_(mcus), row_length_(frame.mcus_per_row()) {
    // Longer spans cost less to start. Shorter ones stay in the cache, and keep all lanes busy to the end.
    constexpr int64_t kSpansPerLane = 12, kPreferredBlocks = 96;
    const int64_t wanted = std::min(mcus.width * mcus.height / (kSpansPerLane * lanes),
                                    kPreferredBlocks / frame.blocks_per_mcu());
    span_mcus_ = std::max<int64_t>(wanted / index.stride(), 1) * index.stride();
  }

  int64_t max_blocks() const { return span_mcus_ * frame_.blocks_per_mcu(); }

  // Even if each of their bytes is stuffed, and each block is followed by a marker.
  int64_t max_bytes() const { return 2 * Lanes::max_bytes_read(max_blocks()) + 4 * max_blocks(); }

  // False if none is left. Otherwise call used() before the next.
  bool next(Run& run) {
    if (rest_.column == rest_.end && !next_span()) return false;
    run = rest_;
    if (const int64_t interval = frame_.restart_interval) {
      run.end = std::min(run.end, run.column + interval - (first_mcu(run.row) + run.column) % interval);
    }
    return true;
  }

  // `size` of the run's bytes come before a marker, after which decoding starts afresh.
  void used(const Run& run, size_t size) {
    rest_ = {run.row, run.end, rest_.end, {}, run.bytes.subspan(std::min(size + 2, run.bytes.size()))};
  }

 private:
  int64_t first_mcu(int64_t row) const { return (mcus_.top + row) * row_length_ + mcus_.left; }

  // The scan from one seek point to the first at or after MCU `end`, whose byte may be stuffed.
  Bytes bytes_between(const SeekPoint& point, int64_t end, int64_t limit) const {
    const int64_t end_bit = index_.point(divide_up(end, index_.stride())).bit, begin = point.bit / 8;
    if (end_bit <= point.bit) reject_index();
    return frame_.scan.subspan(begin,
                               std::min({end_bit / 8 + 2 - begin, std::ssize(frame_.scan) - begin, limit}));
  }

  bool next_span() {
    int64_t row = rest_.row, column = rest_.end;
    if (row < 0 || column == mcus_.width) {
      if (++row == mcus_.height) return false;
      column = -(first_mcu(row) % index_.stride());
      if (row + 1 < mcus_.height) prefetch(row + 1);
    }
    const int64_t end = std::min(column + span_mcus_, mcus_.width);
    const SeekPoint point = index_.point((first_mcu(row) + column) / index_.stride());
    rest_ = {row,
             column,
             end,
             point.predictors,
             bytes_between(point, first_mcu(row) + end, max_bytes()),
             static_cast<int>(point.bit % 8)};
    return true;
  }

  // The file is seldom in the cache, and the CPU cannot foresee the jump to the next row.
  void prefetch(int64_t row) const {
    const int64_t first = first_mcu(row);
    const Bytes bytes =
        bytes_between(index_.point(first / index_.stride()), first + mcus_.width, 32 * kCacheLine);
    for (size_t i = 0; i < bytes.size(); i += kCacheLine) __builtin_prefetch(&bytes[i]);
    if (row + 1 < mcus_.height) index_.prefetch(first_mcu(row + 1) / index_.stride());
  }

  const Frame& frame_;
  const SeekIndex& index_;
  const Rect mcus_;
  const int64_t row_length_;
  int64_t span_mcus_;
  Run rest_;  // Of the current span.
};

class Decoder {
 public:
  Decoder(const Frame& frame, const LaneCodes& codes, const SeekIndex& index, const Rect& mcus,
          Scratch& scratch)
      : codes_(codes),
        runs_(frame, index, mcus, codes_.lane_count()),
        lane_bytes_(runs_.max_bytes() + kUnstuffedPadding),
        input_(scratch.take<uint8_t>(kCacheLine + codes_.lane_count() * lane_bytes_)),
        lanes_(codes_.lane_count(), runs_.max_blocks(), input_, scratch) {
    std::memset(input_, 0, kCacheLine);

    const Component& luma = frame.components[0];
    picture_ = {
        frame.component_count == 1 ? Layout::kGrey : Layout::kYCbCr, {}, luma.across == 2, luma.down == 2};
    for (int c = 0; c < frame.component_count; ++c) add_plane(c, frame.components[c], mcus, scratch);
  }

  Picture decode() {
    int busy = 0;
    for (int lane = 0; lane < codes_.lane_count(); ++lane) busy += start(lane);
    while (busy > 0) {
      for (uint32_t done = codes_.decode(lanes_); done != 0; done &= done - 1) {
        const int lane = std::countr_zero(done);
        if (lanes_.positions[lane] > input_ends_[lane] + Lanes::kMaxSurplusBits) reject_index();
        const Run run = current_[lane];
        if (!start(lane)) --busy;
        finish(run, lanes_.blocks(lane));
      }
    }
    return picture_;
  }

 private:
  void add_plane(int c, const Component& component, const Rect& mcus, Scratch& scratch) {
    const int64_t width = component.across * kBlockSide, height = component.down * kBlockSide;  // Of an MCU.
    const int64_t stride = mcus.width * width;
    uint8_t* samples = scratch.take<uint8_t>(stride * mcus.height * height + kPlaneSlack);
    picture_.planes[c] = {samples, mcus.left * width, mcus.top * height, stride};
    BlockRole role{{}, c, samples, stride, width, height * stride};
    for (int k = 0; k < kBlockSize; ++k) role.quantisers.values[kSlots[k]] = component.quantisers[k];
    for (int64_t y = 0; y < height; y += kBlockSide) {
      for (int64_t x = 0; x < width; x += kBlockSide) {
        role.samples = samples + y * stride + x;
        roles_[mcu_blocks_++] = role;
      }
    }
  }

  // Gives a lane the next run, if there is one.
  bool start(int lane) {
    Run& run = current_[lane];
    if (!runs_.next(run)) {
      lanes_.park(lane);
      return false;
    }
    const int64_t offset = kCacheLine + lane * lane_bytes_;
    const auto [read, written] = kernels_.unstuff(run.bytes, input_ + offset);
    runs_.used(run, read);
    input_ends_[lane] = (offset + written) * 8;
    lanes_.start(lane, offset * 8 + run.first_bit, (run.end - run.column) * mcu_blocks_);
    return true;
  }

  // A run is a few samples wide, and its stores would otherwise wait for one line after the other.
  void prefetch_samples(const Run& run) const {
    for (const BlockRole& role : std::span(roles_, mcu_blocks_)) {
      const uint8_t* const row = role.samples + run.row * role.row_step;
      for (const int64_t column : {std::max<int64_t>(run.column, 0), std::max<int64_t>(run.end - 1, 0)}) {
        for (int y = 0; y < kBlockSide; ++y)
          __builtin_prefetch(row + y * role.stride + column * role.column_step, 1);
      }
    }
  }

  void finish(Run run, Block* blocks) {
    const std::span<const BlockRole> roles(roles_, mcu_blocks_);
    prefetch_samples(run);
    Block* const first = blocks;
    for (; run.column < std::min<int64_t>(run.end, 0); ++run.column) {
      for (const BlockRole& role : roles) run.predictors[role.component] += blocks++->values[0];
    }
    if (blocks != first) std::memset(first, 0, (blocks - first) * sizeof(Block));
    kernels_.inverse_dct(blocks, roles, run.row, run.column, run.end, run.predictors);
    std::memset(blocks + (run.end - run.column) * mcu_blocks_, 0, Lanes::kSurplusBlocks * sizeof(Block));
  }

  const Kernels& kernels_ = kernels();
  const LaneCodes& codes_;
  Runs runs_;
  const int64_t lane_bytes_;
  uint8_t* const input_;            // Zeros for parked lanes, and then each lane's run, unstuffed.
  uint32_t input_ends_[kMaxLanes];  // In bits.
  Lanes lanes_;
  Run current_[kMaxLanes];
  BlockRole roles_[kMaxMcuBlocks];
  int mcu_blocks_ = 0;
  Picture picture_;
};

}  // namespace

bool has_lanes() { return kernels().lane_codes != nullptr; }

Picture decode_with_index(Bytes file, Bytes index, Size size, const Rect& region, Scratch& scratch) {
  const std::optional<Frame> frame = read_frame(file);
  if (!frame) reject_index();
  require_size(frame->size, size);
  const LaneCodes* const codes = kernels().lane_codes(*frame, scratch);
  if (codes == nullptr) reject_index();
  return Decoder(*frame, *codes, SeekIndex(index, *frame), mcus_for(*frame, region), scratch).decode();
}

Picture decode(Bytes file, Bytes index, Size size, const Rect& region, Scratch& scratch) {
  if (has_lanes() && SeekIndex::is_readable(index)) {
    count_run(Kernel::kIndexedDecode);
    return decode_with_index(file, index, size, region, scratch);
  }
  if (const auto frame = read_frame(file)) {
    if (const std::vector<uint8_t> passing = build_passing_index(*frame, scratch); !passing.empty()) {
      count_run(Kernel::kScoutedDecode);
      return decode_with_index(file, passing, size, region, scratch);
    }
  }
  count_run(Kernel::kLibjpegDecode);
  return decode_with_libjpeg(file, size, region, scratch);
}

}  // namespace tensoryard::image::jpeg
