#include "flac.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/vectorised.h"

namespace tensoryard::audio {
namespace {

constexpr int kMostBits = 24, kMostOrder = 32;
constexpr int kLeftAndSide = 8, kSideAndRight = 9, kMidAndSide = 10;  // Lower codes count the channels.

// Reads the highest bit first. Beyond the end there are zeros, and `is_past_end` says so.
class Bits {
 public:
  explicit Bits(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool is_past_end() const { return position_ > 8 * bytes_.size(); }
  void skip(size_t count) { position_ += count; }
  void skip_to_byte() { position_ = (position_ + 7) / 8 * 8; }

  // Up to 32 bits.
  uint32_t read(int count) {
    const uint64_t word = peek();
    position_ += count;
    return word >> 1 >> (63 - count);
  }

  int32_t read_signed(int count) {
    return count == 0 ? 0 : static_cast<int32_t>(read(count) << (32 - count)) >> (32 - count);
  }

  // The number of zeros before the next one.
  uint32_t read_unary() {
    uint32_t zeros = 0;
    while (read(1) == 0 && !is_past_end()) ++zeros;
    return zeros;
  }

  int32_t read_rice(int low_bits) {
    const uint64_t word = peek();
    const int zeros = std::countl_zero(word);
    uint32_t folded;
    if (zeros + 1 + low_bits <= kPeekedBits) [[likely]] {
      // The one that ends the zeros is read along, and stands for one of them.
      folded = (static_cast<uint32_t>(zeros - 1) << low_bits) + (word >> (63 - zeros - low_bits));
      position_ += zeros + 1 + low_bits;
    } else {
      folded = read_unary() << low_bits;
      folded |= read(low_bits);
    }
    return (folded >> 1) ^ -(folded & 1);
  }

 private:
  static constexpr int kPeekedBits = 57;

  uint64_t peek() const {
    const size_t at = position_ / 8;
    uint64_t word = 0;
    if (at + 8 <= bytes_.size()) [[likely]] {
      std::memcpy(&word, &bytes_[at], 8);
      word = __builtin_bswap64(word);
    } else {
      for (size_t i = at; i < bytes_.size(); ++i) word |= uint64_t{bytes_[i]} << (56 - 8 * (i - at));
    }
    return word << position_ % 8;
  }

  std::span<const uint8_t> bytes_;
  size_t position_ = 0;
};

// Each sample is its residual plus a weighted sum of those before it. The first weight is the nearest's.
struct Predictor {
  int order = 0, shift = 0;
  std::array<int32_t, kMostOrder> weights{};
};

constexpr Predictor kFixedPredictors[] = {
    {0, 0, {}}, {1, 0, {1}}, {2, 0, {2, -1}}, {3, 0, {3, -3, 1}}, {4, 0, {4, -6, 4, -1}},
};

// With the order as a constant, the weights stay in registers. Encoders seldom go beyond 12.
template <int kOrder = 12>
void predict(const Predictor predictor, std::span<int32_t> samples) {
  if constexpr (kOrder > 1) {
    if (predictor.order < kOrder) return predict<kOrder - 1>(predictor, samples);
  }
  const auto run = [&](const int order) {
    int32_t last = samples[order - 1];
    for (size_t i = order; i < samples.size(); ++i) {
      int64_t sum = 0;
      for (int j = order - 1; j > 0; --j) sum += int64_t{predictor.weights[j]} * samples[i - 1 - j];
      sum += int64_t{predictor.weights[0]} * last;
      samples[i] = last = static_cast<int32_t>(samples[i] + (sum >> predictor.shift));
    }
  };
  if (predictor.order == kOrder) {
    run(kOrder);
  } else if (predictor.order > 0) {
    run(predictor.order);
  }
}

bool read_residuals(Bits& source, size_t order, std::span<int32_t> samples) {
  Bits bits = source;  // A local copy stays in registers.
  const int method = bits.read(2), parameter_bits = 4 + method, halvings = bits.read(4);
  const size_t partition = samples.size() >> halvings;
  if (method > 1 || partition << halvings != samples.size() || partition < order) return false;
  for (size_t i = order, stop = partition; stop <= samples.size(); stop += partition) {
    const int parameter = bits.read(parameter_bits);
    if (parameter == (1 << parameter_bits) - 1) {
      for (const int width = bits.read(5); i < stop; ++i) samples[i] = bits.read_signed(width);
    } else {
      for (; i < stop; ++i) samples[i] = bits.read_rice(parameter);
    }
  }
  source = bits;
  return true;
}

bool read_predicted(Bits& bits, int type, int width, std::span<int32_t> samples) {
  const bool is_fixed = type >= 8 && type <= 12;
  if (!is_fixed && type < 32) return false;
  Predictor predictor = is_fixed ? kFixedPredictors[type - 8] : Predictor{type - 31};
  if (predictor.order > std::ssize(samples)) return false;
  for (int i = 0; i < predictor.order; ++i) samples[i] = bits.read_signed(width);
  if (!is_fixed) {
    const int precision = bits.read(4) + 1;
    predictor.shift = bits.read_signed(5);
    for (int i = 0; i < predictor.order; ++i) predictor.weights[i] = bits.read_signed(precision);
  }
  if (predictor.shift < 0 || !read_residuals(bits, predictor.order, samples)) return false;
  predict(predictor, samples);
  return true;
}

bool read_subframe(Bits& bits, int width, std::span<int32_t> samples) {
  constexpr int kConstant = 0, kVerbatim = 1;
  const int type = bits.read(7) % 64;
  const int64_t wasted = bits.read(1) ? int64_t{bits.read_unary()} + 1 : 0;  // Low bits that are always 0.
  if (wasted >= width) return false;
  width -= wasted;
  if (type == kConstant) {
    std::ranges::fill(samples, bits.read_signed(width));
  } else if (type == kVerbatim) {
    for (int32_t& sample : samples) sample = bits.read_signed(width);
  } else if (!read_predicted(bits, type, width, samples)) {
    return false;
  }
  if (wasted > 0) {
    for (int32_t& sample : samples) sample = static_cast<uint32_t>(sample) << wasted;
  }
  return !bits.is_past_end();
}

struct Stream {
  int channels = 0, width = 0;
};

Stream read_metadata(Bits& bits) {
  Stream stream;
  if (bits.read(32) != 0x664C6143) return stream;  // "fLaC"
  for (bool is_last = false; !is_last && !bits.is_past_end();) {
    is_last = bits.read(1);
    const bool is_stream_info = bits.read(7) == 0;
    const size_t size = bits.read(24);
    if (Bits info = bits; is_stream_info) {
      info.skip(100);  // The sizes of blocks and frames, and the rate.
      stream.channels = info.read(3) + 1;
      stream.width = info.read(5) + 1;
    }
    bits.skip(8 * size);
  }
  return stream;
}

struct Frame {
  size_t samples = 0;  // 0 if there is no frame of this stream.
  int layout = 0;
};

Frame read_frame_header(Bits& bits, const Stream& stream) {
  constexpr int kWidths[] = {0, 8, 12, -1, 16, 20, 24, 32};
  if (bits.read(16) >> 1 != 0x7FFC) return {};
  const int size_code = bits.read(4), rate_code = bits.read(4), layout = bits.read(4);
  const int width = kWidths[bits.read(4) >> 1];
  // The frame's number is written as UTF-8 is.
  bits.skip(8 * std::max(std::countl_one(static_cast<uint8_t>(bits.read(8))) - 1, 0));
  size_t samples = size_code == 1 ? 192 : size_code < 6 ? 144 << size_code : 1 << size_code;
  if (size_code == 6 || size_code == 7) samples = bits.read(size_code == 6 ? 8 : 16) + 1;
  bits.skip((rate_code == 12 ? 8 : rate_code > 12 ? 16 : 0) + 8);  // A rate, and the CRC.
  const int channels = layout < kLeftAndSide ? layout + 1 : 2;
  const bool fits = channels == stream.channels && (width == 0 || width == stream.width);
  return fits && size_code != 0 && layout <= kMidAndSide ? Frame{samples, layout} : Frame{};
}

void restore_left_and_right(int layout, std::span<int32_t> first, std::span<int32_t> second) {
  for (size_t i = 0; i < first.size(); ++i) {
    const int64_t a = first[i], b = second[i], twice_mid = 2 * a + (b & 1);
    first[i] = layout == kMidAndSide ? (twice_mid + b) >> 1 : layout == kSideAndRight ? a + b : a;
    second[i] = layout == kMidAndSide ? (twice_mid - b) >> 1 : layout == kLeftAndSide ? a - b : b;
  }
}

bool decode(std::span<const uint8_t> file, std::span<float> out) {
  Bits bits(file);
  const Stream stream = read_metadata(bits);
  if (stream.channels == 0 || stream.width > kMostBits) return false;
  const float full_scale = stream.channels << (stream.width - 1);
  std::vector<int32_t> buffer;
  while (!out.empty()) {
    const auto [samples, layout] = read_frame_header(bits, stream);
    if (samples == 0 || samples > out.size()) return false;
    buffer.resize(stream.channels * samples);
    const auto channel = [&, samples = samples](int number) {
      return std::span(buffer).subspan(number * samples, samples);
    };
    for (int number = 0; number < stream.channels; ++number) {
      const bool is_side = layout >= kLeftAndSide && number == (layout == kSideAndRight ? 0 : 1);
      if (!read_subframe(bits, stream.width + is_side, channel(number))) return false;
    }
    bits.skip_to_byte();
    bits.skip(16);  // The CRC.
    if (layout >= kLeftAndSide) restore_left_and_right(layout, channel(0), channel(1));
    std::ranges::copy(channel(0), out.begin());
    for (int number = 1; number < stream.channels; ++number) {
      for (size_t i = 0; i < samples; ++i) out[i] += buffer[number * samples + i];
    }
    for (size_t i = 0; i < samples; ++i) out[i] /= full_scale;
    out = out.subspan(samples);
  }
  return true;
}

}  // namespace

bool decode_flac(std::span<const uint8_t> file, std::span<float> out) {
  bool is_decoded = false;
  run_vectorised([&] { is_decoded = decode(file, out); });
  return is_decoded;
}

}  // namespace tensoryard::audio
