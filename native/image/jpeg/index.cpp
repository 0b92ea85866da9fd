#include "index.h"

#include <algorithm>
#include <stdexcept>

#include "bits.h"
#include "huffman.h"
#include "kernels/vectorised.h"
#include "scouts.h"

namespace tensoryard::image::jpeg {
namespace {

constexpr uint16_t kVersion = 1;

struct Header {
  uint16_t version, stride;
};

using Entry = uint64_t;  // From the lowest bit: the position, then the three predictors in two's complement.
constexpr int kPositionBits = 31;
constexpr int kPredictorBits = 11;  // All that the DC coefficient of 8-bit samples needs.
constexpr int kPredictorLimit = 1 << (kPredictorBits - 1);

constexpr int kMaxPercentOfFile = 4;
constexpr int64_t kMinStride = 4;  // Closer points would cost more disk than they save time.

Entry pack(const SeekPoint& point) {
  Entry entry = point.bit;
  for (int c = 0; c < kMaxComponents; ++c) {
    entry |= static_cast<Entry>(point.predictors[c] & (2 * kPredictorLimit - 1))
             << (kPositionBits + c * kPredictorBits);
  }
  return entry;
}

SeekPoint unpack(Entry entry) {
  SeekPoint point{static_cast<int64_t>(entry % (Entry{1} << kPositionBits)), {}};
  for (int c = 0; c < kMaxComponents; ++c) {
    const int above = 64 - kPositionBits - (c + 1) * kPredictorBits;
    point.predictors[c] = static_cast<int64_t>(entry << above) >> (64 - kPredictorBits);
  }
  return point;
}

size_t index_size(const Frame& frame, int64_t stride) {
  return sizeof(Header) + (divide_up(frame.mcu_count(), stride) + 1) * sizeof(Entry);
}

// One longer than a row would have each row decode the one above again.
int64_t max_stride(const Frame& frame) {
  return std::min<int64_t>(frame.mcus_per_row(), kMaxStrideBlocks / frame.blocks_per_mcu());
}

// The shortest stride that fits, or 0.
int64_t choose_stride(const Frame& frame, size_t file_size) {
  for (int64_t stride = std::min(kMinStride, frame.mcus_per_row()); stride <= max_stride(frame); ++stride) {
    if (index_size(frame, stride) * 100 <= file_size * kMaxPercentOfFile) return stride;
  }
  return 0;
}

// Steps through a scan, and accepts only what libjpeg and the indexed decoder read alike.
class ScanWalker {
 public:
  ScanWalker(const Frame& frame, const HuffmanTables& huffman, Scratch& scratch)
      : frame_(frame),
        huffman_(huffman),
        scratch_(scratch),
        scouted_(Scouts::pay_for(frame)),
        data_(scratch.take<uint8_t>(frame.scan.size() + kUnstuffedPadding)) {
    start_interval(0);
  }

  bool skip_mcu() {
    bool sound = true;
    if (!scouts_.skip_mcu(position_, predictors_)) {
      run_vectorised([&] {  // For the shifts that came with AVX2.
        for (int block = 0; sound && block < frame_.blocks_per_mcu(); ++block)
          sound = skip_block(frame_.component_of(block));
      });
    }
    const auto fits = [](int dc) { return dc >= -kPredictorLimit && dc < kPredictorLimit; };
    return sound && std::ranges::all_of(predictors_, fits);
  }

  // Passes the n-th restart marker, which must come right after the byte that holds the last bit read.
  bool restart(int64_t n) {
    const Bytes rest = frame_.scan.subspan(interval_end_);
    const bool found =
        end_ - position_ < 8 && rest.size() >= 2 && rest[1] == kFirstRestartMarker + n % kRestartMarkers;
    if (found) start_interval(interval_end_ + 2);
    return found;
  }

  SeekPoint here() {
    const size_t byte = position_ / 8;
    while (const void* prefix = std::memchr(data_ + counted_, kMarkerPrefix, byte - counted_)) {
      counted_ = static_cast<const uint8_t*>(prefix) + 1 - data_;
      ++dropped_;
    }
    counted_ = byte;
    return {static_cast<int64_t>(dropped_ * 8 + position_), predictors_};
  }

 private:
  void start_interval(size_t start) {
    const auto [read, written] = kernels().unstuff(frame_.scan.subspan(start), data_);
    interval_end_ = start + read;
    end_ = written * 8;
    dropped_ = start;
    position_ = counted_ = 0;
    predictors_ = {};
    if (scouted_) scouts_ = Scouts(frame_, data_, end_, scratch_);
  }

  // The last step of the symbol that `window` starts with. An escape before it is taken here.
  Step look_up(const Step* root, uint64_t& window, uint64_t& position) const {
    const Step step = root[window >> (64 - kRootBits)];
    if (step.advance != Step::kEscape) [[likely]]
      return step;
    position += kEscapeBits;
    window = peek(data_, position);
    return huffman_.steps[step.bias + (window >> (64 - kLeafBits))];
  }

  bool skip_block(int component) {
    uint64_t position = position_, window = peek(data_, position);
    Step step = look_up(huffman_.steps + huffman_.dc[component], window, position);
    if (step.advance == Step::kNoSymbol) return false;
    predictors_[component] += step.value(window);
    position += step.length;

    const Step* const root = huffman_.steps + huffman_.ac[component];
    int left = kBlockSize - 1;
    while (left > 0 && position <= end_) {
      window = peek(data_, position);
#pragma GCC unroll 3
      for (int i = 0; i < kWindowBits / kMaxStepBits && left > 0; ++i) {
        step = look_up(root, window, position);
        window <<= step.length;
        position += step.length;
        left -= step.advance;
      }
    }
    position_ = position;
    return position <= end_ && (left == 0 || step.advance == Step::kEndOfBlock);
  }

  const Frame& frame_;
  const HuffmanTables& huffman_;
  Scratch& scratch_;
  const bool scouted_;
  uint8_t* data_;             // The current restart interval, unstuffed.
  uint64_t position_, end_;   // In bits of data_. Between blocks, position_ <= end_.
  size_t interval_end_;       // In bytes of the scan.
  size_t counted_, dropped_;  // data_[counted_] is byte counted_ + dropped_ of the scan.
  Predictors predictors_;
  Scouts scouts_;
};

std::vector<uint8_t> index_with_stride(const Frame& frame, int64_t stride, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  const int64_t interval = frame.restart_interval;
  if (stride == 0 || frame.scan.size() * 8 >= size_t{1} << kPositionBits) return {};
  HuffmanTables& huffman = *scratch.take<HuffmanTables>(1);
  if (!huffman.build(frame)) return {};
  std::vector<uint8_t> index(index_size(frame, stride));
  uint8_t* next = index.data();
  const auto append = [&](const auto& record) {
    std::memcpy(next, &record, sizeof record);
    next += sizeof record;
  };
  append(Header{kVersion, static_cast<uint16_t>(stride)});
  ScanWalker walker(frame, huffman, scratch);
  for (int64_t mcu = 0, count = frame.mcu_count(), point = 0; mcu < count; ++mcu) {
    if (interval != 0 && mcu != 0 && mcu % interval == 0 && !walker.restart(mcu / interval - 1)) return {};
    if (mcu == point) append(pack(walker.here())), point += stride;
    if (!walker.skip_mcu()) return {};
  }
  append(pack(walker.here()));
  return index;
}

}  // namespace

std::vector<uint8_t> build_index(const Frame& frame, size_t file_size, Scratch& scratch) {
  return index_with_stride(frame, choose_stride(frame, file_size), scratch);
}

std::vector<uint8_t> build_passing_index(const Frame& frame, Scratch& scratch) {
  return index_with_stride(frame, Scouts::pay_for(frame) ? std::min(kMinStride, frame.mcus_per_row()) : 0,
                           scratch);
}

bool SeekIndex::is_readable(Bytes bytes) {
  return bytes.size() >= sizeof(Header) && (bytes[0] | bytes[1] << 8) == kVersion;
}

SeekIndex::SeekIndex(Bytes bytes, const Frame& frame) : scan_bits_(frame.scan.size() * 8) {
  if (!is_readable(bytes)) reject_index();
  Header header;
  std::memcpy(&header, bytes.data(), sizeof header);
  stride_ = header.stride;
  if (stride_ == 0 || stride_ > max_stride(frame) || bytes.size() != index_size(frame, stride_)) {
    reject_index();
  }
  entries_ = bytes.subspan(sizeof header);
}

SeekPoint SeekIndex::point(int64_t number) const {
  Entry entry;
  std::memcpy(&entry, &entries_[number * sizeof entry], sizeof entry);
  const SeekPoint point = unpack(entry);
  if (point.bit > scan_bits_) reject_index();
  return point;
}

void SeekIndex::prefetch(int64_t number) const { __builtin_prefetch(&entries_[number * sizeof(Entry)]); }

void reject_index() { throw std::invalid_argument("the seek index does not belong to this JPEG"); }

}  // namespace tensoryard::image::jpeg
