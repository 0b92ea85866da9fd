#include "libjpeg.h"

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <stdexcept>
#include <string>

// These need <cstdio> first, and each other in this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace tensoryard::image::jpeg {
namespace {

// Each scan of a progressive file can cost a pass over the image for a few bytes. Encoders write about ten.
constexpr int kMaxScans = 100;

constexpr int kLowFrequencies = 10;  // The first coefficients of a block, in zigzag order.

constexpr char kCutShort[] = "the JPEG is cut short";

class Failure : public std::invalid_argument {
 public:
  Failure(const std::string& cause, int code) : std::invalid_argument(cause), code(code) {}
  int code;
};

// A libjpeg decompressor that prints nothing and throws Failure.
class Decompressor {
 public:
  explicit Decompressor(Bytes file) : file_(file) {
    info.err = jpeg_std_error(&errors_);
    info.client_data = this;
    errors_.error_exit = [](j_common_ptr common) { of(common).fail(nullptr); };
    errors_.emit_message = [](j_common_ptr common, int) { of(common).on_message(); };
    progress_.progress_monitor = [](j_common_ptr common) {
      if (of(common).info.input_scan_number > kMaxScans) of(common).fail("the JPEG has more than 100 scans");
    };
  }
  Decompressor(const Decompressor&) = delete;
  ~Decompressor() { jpeg_destroy_decompress(&info); }

  void read_header() {
    if (file_.empty()) throw std::invalid_argument("the file is empty");
    guarded([&] {
      jpeg_create_decompress(&info);
      info.progress = &progress_;
      jpeg_mem_src(&info, file_.data(), file_.size());
      jpeg_read_header(&info, TRUE);
      // Only a single Huffman scan shows by itself whether it is whole.
      needs_end_marker_ = info.arith_code || jpeg_has_multiple_scans(&info);
    });
    info.out_color_space = JCS_RGB;
  }

  // Starts decoding at row `top`, and widens the columns to what libjpeg will deliver.
  void start(int64_t top, JDIMENSION& left, JDIMENSION& width) {
    guarded([&] {
      jpeg_start_decompress(&info);
      if (width < info.output_width) jpeg_crop_scanline(&info, &left, &width);
      if (top > 0) jpeg_skip_scanlines(&info, top);
    });
  }

  void read_rows(uint8_t* pixels, int64_t stride, int64_t count) {
    guarded([&] {
      for (JSAMPROW row = pixels; row < pixels + count * stride; row += stride) {
        jpeg_read_scanlines(&info, &row, 1);
      }
    });
  }

  jpeg_decompress_struct info{};

 private:
  static Decompressor& of(j_common_ptr common) { return *static_cast<Decompressor*>(common->client_data); }

  // Exceptions cannot cross C, so fail() jumps back here. `calls` must own nothing with a destructor.
  template <typename Calls>
  void guarded(Calls calls) {
    if (setjmp(on_failure_) == 0) return calls();
    char message[JMSG_LENGTH_MAX];
    errors_.format_message(reinterpret_cast<j_common_ptr>(&info), message);
    if (ran_out_) throw Failure(kCutShort, JWRN_JPEG_EOF);
    if (cause_ != nullptr) throw Failure(cause_, JMSG_NOMESSAGE);
    throw Failure(std::string("the JPEG cannot be decoded: ") + message, errors_.msg_code);
  }

  [[noreturn]] void fail(const char* cause) {
    cause_ = cause;
    std::longjmp(on_failure_, 1);
  }

  // libjpeg only warns when it makes up pixels. Its other warnings are about harmless oddities.
  void on_message() {
    switch (errors_.msg_code) {
      case JWRN_JPEG_EOF:
        ran_out_ = true;
        if (needs_end_marker_) fail(kCutShort);
        break;
      case JWRN_HIT_MARKER:
      case JWRN_HUFF_BAD_CODE:
      case JWRN_MUST_RESYNC:
#if JPEG_LIB_VERSION >= 70 || defined(D_ARITH_CODING_SUPPORTED)
      case JWRN_ARITH_BAD_CODE:
#endif
        fail(nullptr);
    }
  }

  Bytes file_;
  jpeg_error_mgr errors_;
  jpeg_progress_mgr progress_{};
  std::jmp_buf on_failure_;
  const char* cause_ = nullptr;  // Null for libjpeg's own message.
  bool needs_end_marker_ = true, ran_out_ = false;
};

// libjpeg guesses the low frequencies that a progressive file leaves out, and each version guesses
// differently.
bool lacks_low_frequencies(const jpeg_decompress_struct& info) {
  if (!info.progressive_mode) return false;
  return std::any_of(info.coef_bits, info.coef_bits + info.num_components, [](const auto& missing_bits) {
    return std::any_of(missing_bits + 1, missing_bits + kLowFrequencies, [](int bits) { return bits != 0; });
  });
}

}  // namespace

void require_size(Size found, Size expected) {
  if (found.width == expected.width && found.height == expected.height) return;
  const auto text = [](Size size) { return std::to_string(size.width) + "x" + std::to_string(size.height); };
  throw std::invalid_argument("the JPEG is " + text(found) + ", but its record says " + text(expected));
}

bool check_with_libjpeg(Bytes file) {
  Decompressor jpeg(file);
  try {
    jpeg.read_header();
    if (jpeg.info.data_precision != 8 || (jpeg.info.num_components != 1 && jpeg.info.num_components != 3)) {
      return false;
    }
    JDIMENSION left = 0, width = jpeg.info.image_width;
    jpeg.start(jpeg.info.image_height - 1, left, width);
    std::vector<uint8_t> last_row(width * kRgb);
    jpeg.read_rows(last_row.data(), last_row.size(), 1);
  } catch (const Failure& failure) {
    if (failure.code == JERR_BAD_PRECISION || failure.code == JERR_SOF_UNSUPPORTED) return false;
    throw;
  }
  return !lacks_low_frequencies(jpeg.info);
}

void check_header_with_libjpeg(Bytes file) { Decompressor(file).read_header(); }

Picture decode_with_libjpeg(Bytes file, Size size, const Rect& region, Scratch& scratch) {
  Decompressor jpeg(file);
  jpeg.read_header();
  require_size({jpeg.info.image_width, jpeg.info.image_height}, size);
  // libjpeg upsamples chroma as if the crop were the whole image, so keep its edges away from the region.
  const int64_t margin = 4 * (jpeg.info.max_h_samp_factor - 1);
  JDIMENSION left = std::max<int64_t>(region.left - margin, 0);
  JDIMENSION width = std::min(region.left + region.width + margin, size.width) - left;
  jpeg.start(region.top, left, width);
  if (lacks_low_frequencies(jpeg.info)) throw std::invalid_argument("the JPEG lacks some low frequencies");
  const int64_t stride = round_up(width * kRgb, 32);  // Its colour conversion is fastest on aligned rows.
  uint8_t* pixels = scratch.take<uint8_t>(stride * region.height + kPlaneSlack);
  jpeg.read_rows(pixels, stride, region.height);
  return {Layout::kInterleavedRgb, {{pixels, left, region.top, stride, kRgb}}};
}

}  // namespace tensoryard::image::jpeg
