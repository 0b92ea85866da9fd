#include "png_file.h"

#include <png.h>

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <string>

#include "checks.h"
#include "kernels.h"
#include "numbers.h"
#include "png_samples.h"

namespace tensoryard::image {
namespace {

class Reader {
 public:
  Reader(Bytes file, Size size) : rest_(file), size_(size) {
    handles_.png = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, const char*) {});
    handles_.info = png_create_info_struct(png());
    if (!handles_.info) throw std::bad_alloc();
    guarded([&] {
      png_set_read_fn(png(), this, read);
      png_set_user_limits(png(), PNG_UINT_31_MAX, PNG_UINT_31_MAX);
      png_set_keep_unknown_chunks(png(), PNG_HANDLE_CHUNK_NEVER, nullptr, -1);  // Profiles and text.
      // The file was checked when it was stored, and its part has checksums.
      png_set_crc_action(png(), PNG_CRC_QUIET_USE, PNG_CRC_QUIET_USE);
#ifdef PNG_IGNORE_ADLER32
      png_set_option(png(), PNG_IGNORE_ADLER32, PNG_OPTION_ON);
#endif
      png_read_info(png(), info());
    });
    require(size == Size{png_get_image_width(png(), info()), png_get_image_height(png(), info())},
            "the PNG does not have the size that its record says");
    check_pixel_count(size);
    count_run(Kernel::kPngDecode);
  }

  int colour_type() const { return png_get_color_type(png(), info()); }
  int channels() const { return png_get_channels(png(), info()); }
  bool has_alpha() const {
    return (colour_type() & PNG_COLOR_MASK_ALPHA) || png_get_valid(png(), info(), PNG_INFO_tRNS);
  }
  bool is_interlaced() const { return png_get_interlace_type(png(), info()) != PNG_INTERLACE_NONE; }
  int bits() const { return png_get_bit_depth(png(), info()); }
  NumberType type() const { return bits() == 16 ? NumberType::kUint16 : NumberType::kUint8; }

  // Rows without padding, and then kPlaneSlack. `convert` asks libpng for pixels of `pixel_bytes`.
  template <typename Convert>
  uint8_t* read_rows(int64_t rows, int64_t pixel_bytes, Convert convert, Scratch& scratch) {
    int passes = 1;
    guarded([&] {
      convert(png());
      passes = png_set_interlace_handling(png());
      png_read_update_info(png(), info());
    });
    const size_t stride = size_.width * pixel_bytes;
    require(png_get_rowbytes(png(), info()) == stride, "the PNG has pixels of an unexpected kind");
    if (passes > 1) rows = size_.height;
    uint8_t* const pixels = scratch.take<uint8_t>(stride * rows + kPlaneSlack);
    guarded([&] {
      for (int64_t y = 0; y < passes * rows; ++y) png_read_row(png(), pixels + y % rows * stride, nullptr);
    });
    return pixels;
  }

 private:
  struct Handles {
    png_structp png = nullptr;
    png_infop info = nullptr;
    ~Handles() { png_destroy_read_struct(&png, &info, nullptr); }
  };

  png_structp png() const { return handles_.png; }
  png_infop info() const { return handles_.info; }

  // libpng leaves by longjmp, so `calls` must hold nothing that has a destructor.
  template <typename Calls>
  void guarded(Calls calls) {
    if (setjmp(png_jmpbuf(png())))
      throw std::invalid_argument(std::string("the PNG is damaged: ") + message_);
    calls();
  }

  static void fail(png_structp png, const char* message) {
    auto& reader = *static_cast<Reader*>(png_get_error_ptr(png));
    std::snprintf(reader.message_, sizeof reader.message_, "%s", message);
    png_longjmp(png, 1);
  }

  static void read(png_structp png, png_bytep out, size_t size) {
    Bytes& rest = static_cast<Reader*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, "it is cut short");
    std::copy_n(rest.data(), size, out);
    rest = rest.subspan(size);
  }

  Bytes rest_;
  Size size_;
  Handles handles_;
  char message_[128];
};

// From RGBA to RGB, as Pillow's alpha_composite.
void blend_in_place(uint8_t* pixels, int64_t count, uint8_t background) {
  for (int64_t i = 0; i < count; ++i) {
    const uint8_t* const pixel = pixels + i * (kRgb + 1);
    const uint32_t alpha = pixel[kRgb], behind = background * (255 - alpha) + 127;
    for (int c = 0; c < kRgb; ++c) pixels[i * kRgb + c] = (pixel[c] * alpha + behind) / 255;
  }
}

}  // namespace

bool is_png(Bytes file) { return file.size() >= 8 && png_sig_cmp(file.data(), 0, 8) == 0; }

Size png_size(Bytes file) {
  if (file.size() < 24 || std::memcmp(&file[12], "IHDR", 4) != 0) return {};
  return {png_get_uint_32(&file[16]), png_get_uint_32(&file[20])};
}

Picture decode_png(const Source& source, int64_t rows, Scratch& scratch) {
  Reader reader(bytes_at(source.data, source.data_size), source.stored());
  const bool blends = source.blends_alpha && reader.has_alpha();
  const auto to_rgb = [=](png_structp png) {
    png_set_expand(png);
    png_set_strip_16(png);
    if (!blends) png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
  };
  uint8_t* const pixels = reader.read_rows(rows, kRgb + blends, to_rgb, scratch);
  if (blends) blend_in_place(pixels, source.width * rows, source.background);
  return {Layout::kInterleavedRgb, {{pixels, 0, 0, source.width * kRgb, kRgb}}};
}

Numbers decode_png_classes(Bytes file, Size size, int64_t rows, Scratch& scratch) {
  Reader reader(file, size);
  const NumberType type = reader.colour_type() == PNG_COLOR_TYPE_RGBA ? NumberType::kInt32 : reader.type();
  if (reader.channels() == 1 && reader.bits() >= 8 && !reader.is_interlaced()) {
    if (const uint8_t* numbers = read_plain_rows(file, size, 1, item_size_of(type), rows, scratch))
      return {numbers, type};
  }
  const auto to_numbers = [](png_structp png) {
    png_set_packing(png);
    png_set_swap(png);
  };
  return {reader.read_rows(rows, item_size_of(type), to_numbers, scratch), type};
}

Numbers decode_png_samples(Bytes file, Size size, int64_t rows, int64_t channels, NumberType type,
                           Scratch& scratch) {
  Reader reader(file, size);
  require(type == reader.type() && channels >= 1 && channels <= 4,
          "the PNG has pixels of an unexpected kind");
  if (type == NumberType::kUint16 && channels == reader.channels() && !reader.is_interlaced()) {
    if (const uint8_t* samples = read_plain_rows(file, size, channels, 2, rows, scratch))
      return {samples, type};
  }
  const auto to_samples = [=](png_structp png) {
    png_set_expand(png);
    if (channels % 2 == 1) png_set_strip_alpha(png);  // Which a transparent colour has just become.
    png_set_swap(png);
  };
  return {reader.read_rows(rows, channels * item_size_of(type), to_samples, scratch), type};
}

}  // namespace tensoryard::image
