#include "markers.h"

#include <algorithm>
#include <string_view>

namespace tensoryard::image::jpeg {
namespace {

enum Marker : uint8_t {
  kBaselineFrame = 0xC0,
  kExtendedFrame = 0xC1,  // The same, with more tables and larger quantisers allowed.
  kHuffmanCodes = 0xC4,
  kArithmeticCodes = 0xCC,
  kLastFrame = 0xCF,
  kStartOfImage = 0xD8,
  kStartOfScan = 0xDA,
  kQuantisers = 0xDB,
  kRestartInterval = 0xDD,
  kJfif = 0xE0,  // The first application segment.
  kAdobe = 0xEE,
  kLastApplication = 0xEF,
  kComment = 0xFE,
};

constexpr int kTableSlots = 4;
constexpr int kMaxSide = 65500;  // libjpeg's limit.
constexpr int kMaxDcSymbol = 15;
constexpr int kMinHalvedWidth = 5;  // libjpeg upsamples the chroma of narrower images by another rule.

int big_endian(Bytes bytes, size_t at) { return bytes[at] << 8 | bytes[at + 1]; }

bool starts_with(Bytes bytes, std::string_view text) {
  return bytes.size() >= text.size() && std::equal(text.begin(), text.end(), bytes.begin());
}

// Calls visit(marker, body) for each segment while that is true. Returns the scan, if they get that far.
template <typename Visit>
std::optional<Bytes> visit_segments(Bytes rest, Visit visit) {
  if (!is_jpeg(rest)) return std::nullopt;
  rest = rest.subspan(2);
  while (rest.size() >= 4) {
    if (rest[0] != kMarkerPrefix || rest[1] == kMarkerPrefix || rest[1] == 0) {
      rest = rest.subspan(1);  // Padding or litter between segments.
      continue;
    }
    const uint8_t marker = rest[1];
    const size_t length = big_endian(rest, 2);  // Counts itself, but not the marker.
    if (length < 2 || length > rest.size() - 2 || !visit(marker, rest.subspan(4, length - 2))) break;
    rest = rest.subspan(2 + length);
    if (marker == kStartOfScan) return rest;
  }
  return std::nullopt;
}

// Each read_ method takes the body of a segment, and is false if that rules out an index.
class Parser {
 public:
  std::optional<Frame> parse(Bytes file) {
    const auto scan =
        visit_segments(file, [&](uint8_t marker, Bytes body) { return read_segment(marker, body); });
    if (!scan) return std::nullopt;
    frame_.scan = *scan;
    return frame_;
  }

 private:
  bool read_segment(uint8_t marker, Bytes body) {
    using namespace std::string_view_literals;
    switch (marker) {
      case kBaselineFrame:
      case kExtendedFrame:
        return read_frame_header(body);
      case kHuffmanCodes:
        return read_huffman_codes(body);
      case kQuantisers:
        return read_quantisers(body);
      case kStartOfScan:
        return read_scan_header(body) && is_grey_or_ycbcr();
      case kRestartInterval:
        if (body.size() == 2) frame_.restart_interval = big_endian(body, 0);
        return body.size() == 2;
      case kJfif:
        saw_jfif_ |= body.size() >= 14 && starts_with(body, "JFIF\0"sv);
        return true;
      case kAdobe:
        if (body.size() >= 12 && starts_with(body, "Adobe")) adobe_transform_ = body[11];
        return true;
      default:
        return marker == kComment || (marker > kJfif && marker <= kLastApplication);
    }
  }

  // Precision, height, width, the number of components, and for each: id, sampling, quantiser slot.
  bool read_frame_header(Bytes body) {
    if (frame_.component_count != 0 || body.size() < 6 || body[0] != 8) return false;
    frame_.size = {big_endian(body, 3), big_endian(body, 1)};
    const auto [shorter, longer] = std::minmax(frame_.size.width, frame_.size.height);
    const size_t count = frame_.component_count = body[5];
    if (shorter == 0 || longer > kMaxSide || (count != 1 && count != 3) || body.size() != 6 + 3 * count) {
      return false;
    }
    for (size_t c = 0; c < count; ++c) {
      const Bytes fields = body.subspan(6 + 3 * c, 3);
      ids_[c] = fields[0];
      quantiser_slots_[c] = fields[2];
      const int across = fields[1] >> 4, down = fields[1] & 15;
      if (across < 1 || across > 4 || down < 1 || down > 4 || fields[2] >= kTableSlots) return false;
      Component& component = frame_.components[c];
      component.across = count == 1 ? 1 : across;  // A lone component's MCU is one block, whatever it says.
      component.down = count == 1 ? 1 : down;
      if (component.across > (c == 0 ? 2 : 1) || component.down > component.across) return false;
    }
    return frame_.components[0].across == 1 || frame_.size.width >= kMinHalvedWidth;
  }

  // For each code: class (DC or AC) and slot, counts, symbols.
  bool read_huffman_codes(Bytes body) {
    while (body.size() > kMaxCodeLength) {
      const int is_ac = body[0] >> 4, slot = body[0] & 15;
      const Bytes counts = body.subspan(1, kMaxCodeLength), rest = body.subspan(1 + kMaxCodeLength);
      size_t total = 0, share = 0;  // Of all 16-bit strings, how many start with a word.
      for (int i = 0; i < kMaxCodeLength; ++i) {
        total += counts[i], share += counts[i] << (kMaxCodeLength - 1 - i);
      }
      if (is_ac > 1 || slot >= kTableSlots || total > 256 || total > rest.size()) return false;
      if (share >= 1 << kMaxCodeLength) return false;
      const Bytes symbols = rest.first(total);
      if (!is_ac && std::any_of(symbols.begin(), symbols.end(), [](int s) { return s > kMaxDcSymbol; })) {
        return false;
      }
      (is_ac ? ac_codes_ : dc_codes_)[slot] = {counts.data(), symbols.data()};
      body = rest.subspan(total);
    }
    return body.empty();
  }

  // For each table: width (8 or 16 bits) and slot, values.
  bool read_quantisers(Bytes body) {
    while (!body.empty()) {
      const size_t width = 1 + (body[0] >> 4), slot = body[0] & 15;
      if (width > 2 || slot >= kTableSlots || body.size() < 1 + width * kBlockSize) return false;
      Quantisers& table = quantisers_[slot].emplace();
      for (int k = 0; k < kBlockSize; ++k) table[k] = width == 1 ? body[1 + k] : big_endian(body, 1 + 2 * k);
      body = body.subspan(1 + width * kBlockSize);
    }
    return true;
  }

  // The number of components, for each its id and Huffman slots, and three bytes for progressive files.
  bool read_scan_header(Bytes body) {
    const size_t count = frame_.component_count;
    if (count == 0 || body.size() != 4 + 2 * count || body[0] != count) return false;
    if (count == 3 && (ids_[0] == ids_[1] || ids_[0] == ids_[2] || ids_[1] == ids_[2])) return false;
    for (size_t c = 0; c < count; ++c) {
      const int id = body[1 + 2 * c], dc_slot = body[2 + 2 * c] >> 4, ac_slot = body[2 + 2 * c] & 15;
      if (id != ids_[c] || dc_slot >= kTableSlots || ac_slot >= kTableSlots) return false;
      const auto& quantisers = quantisers_[quantiser_slots_[c]];
      if (!quantisers || !dc_codes_[dc_slot].counts || !ac_codes_[ac_slot].counts) return false;
      Component& component = frame_.components[c];
      component.quantisers = *quantisers;
      component.dc = dc_codes_[dc_slot];
      component.ac = ac_codes_[ac_slot];
    }
    return true;
  }

  // The format does not say what three components mean. This is libjpeg's guess.
  bool is_grey_or_ycbcr() const {
    if (frame_.component_count == 1 || saw_jfif_) return true;
    if (adobe_transform_) return *adobe_transform_ != 0;
    return !starts_with(ids_, "RGB");
  }

  Frame frame_{};
  uint8_t ids_[kMaxComponents] = {}, quantiser_slots_[kMaxComponents] = {};
  std::optional<Quantisers> quantisers_[kTableSlots];
  HuffmanCode dc_codes_[kTableSlots], ac_codes_[kTableSlots];
  bool saw_jfif_ = false;
  std::optional<uint8_t> adobe_transform_;
};

}  // namespace

bool is_jpeg(Bytes file) { return file.size() >= 2 && file[0] == kMarkerPrefix && file[1] == kStartOfImage; }

Size frame_size(Bytes file) {
  Size size{};
  visit_segments(file, [&](uint8_t marker, Bytes body) {
    const bool is_frame = marker >= kBaselineFrame && marker <= kLastFrame && marker != kHuffmanCodes &&
                          marker != kArithmeticCodes;
    if (is_frame && body.size() >= 5) size = {big_endian(body, 3), big_endian(body, 1)};
    return !is_frame;
  });
  return size.width > 0 && size.height > 0 ? size : Size{};
}

std::optional<Frame> read_frame(Bytes file) { return Parser().parse(file); }

}  // namespace tensoryard::image::jpeg
