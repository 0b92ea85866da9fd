// What the fuzz target asks libjpeg directly.
#pragma once

#include <csetjmp>
#include <cstdio>
#include <cstdlib>

#include "image/picture.h"

// After <cstdio>, which it needs.
#include <jpeglib.h>

namespace tensoryard::image {

// Calls ask(info) after reading the header, and gives up quietly on an error.
template <typename Ask>
void ask_libjpeg(Bytes file, Ask ask) {
  std::jmp_buf on_error;
  jpeg_error_mgr errors;
  jpeg_decompress_struct info{};
  info.err = jpeg_std_error(&errors);
  info.client_data = &on_error;
  errors.error_exit = [](j_common_ptr info) {
    std::longjmp(*static_cast<std::jmp_buf*>(info->client_data), 1);
  };
  errors.emit_message = [](j_common_ptr, int) {};
  if (setjmp(on_error) == 0) {
    jpeg_create_decompress(&info);
    jpeg_mem_src(&info, file.data(), file.size());
    jpeg_read_header(&info, TRUE);
    ask(info);
  }
  jpeg_destroy_decompress(&info);
}

// 0 x 0 if the header is damaged.
inline Size size_of(Bytes file) {
  Size size{};
  ask_libjpeg(file, [&](jpeg_decompress_struct& info) { size = {info.image_width, info.image_height}; });
  return size;
}

// Coefficients that no image has overflow 16 bits in the inverse DCT. libjpeg's own versions of it then
// differ.
inline bool may_overflow(Bytes file) {
  constexpr int64_t kSafeSum = 5800;  // The first pass multiplies by at most 5.6.
  bool found = true;                  // Unless libjpeg can read the file to its end.
  ask_libjpeg(file, [&](jpeg_decompress_struct& info) {
    jvirt_barray_ptr* planes = jpeg_read_coefficients(&info);
    found = false;
    for (int c = 0; c < info.num_components; ++c) {
      const jpeg_component_info& component = info.comp_info[c];
      for (JDIMENSION y = 0; y < component.height_in_blocks; ++y) {
        JBLOCKROW row =
            *info.mem->access_virt_barray(reinterpret_cast<j_common_ptr>(&info), planes[c], y, 1, FALSE);
        for (JDIMENSION x = 0; x < component.width_in_blocks; ++x) {
          int64_t sum = 0;
          for (int k = 0; k < DCTSIZE2; ++k) sum += std::abs(row[x][k] * component.quant_table->quantval[k]);
          found |= sum > kSafeSum;
        }
      }
    }
  });
  return found;
}

}  // namespace tensoryard::image
