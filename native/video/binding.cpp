#include "../binding.h"

#include <stdexcept>

#include "image/yuv.h"

namespace tensoryard::image {
namespace {

using Bytes = Vector<const uint8_t>;
using Pixels = nb::ndarray<uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

YuvFrame::Plane plane_of(const Bytes& bytes, int64_t stride, int64_t row_bytes, int64_t height) {
  const int64_t size = bytes.size();
  if (stride < row_bytes || stride > size || (height - 1) * stride + row_bytes > size) {
    throw std::invalid_argument("a plane is smaller than its frame");
  }
  return {bytes.data(), stride};
}

void fill_rgb(const Bytes& y, int64_t y_stride, const Bytes& u, int64_t u_stride, const Bytes& v,
              int64_t v_stride, int bits, bool is_half_wide, bool is_half_high, double red_weight,
              double blue_weight, bool is_full_range, const Pixels& out) {
  if (bits < 8 || bits > 16) throw std::invalid_argument("a sample has from 8 to 16 bits");
  const int64_t height = out.shape(0), width = out.shape(1);
  YuvFrame frame{{},           {},           {},         width,       height,       bits,
                 is_half_wide, is_half_high, red_weight, blue_weight, is_full_range};
  const int64_t chroma_bytes = frame.chroma_width() * frame.sample_bytes();
  frame.y = plane_of(y, y_stride, width * frame.sample_bytes(), height);
  frame.u = plane_of(u, u_stride, chroma_bytes, frame.chroma_height());
  frame.v = plane_of(v, v_stride, chroma_bytes, frame.chroma_height());
  yuv_to_rgb(frame, out.data());
}

void bind(nb::module_ module) {
  module.def("yuv_to_rgb", &fill_rgb, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(),
             WithoutGil());
}

const Submodule submodule("video", bind);

}  // namespace
}  // namespace tensoryard::image
