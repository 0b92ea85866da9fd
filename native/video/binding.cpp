#include "../binding.h"

#include <stdexcept>

#include "image/yuv.h"

namespace tensoryard::image {
namespace {

using Bytes = Vector<const uint8_t>;
using Pixels = nb::ndarray<uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

YuvFrame::Plane plane_of(const Bytes& bytes, int64_t stride, int64_t width, int64_t height) {
  const int64_t size = bytes.size();
  if (stride < width || stride > size || (height - 1) * stride + width > size) {
    throw std::invalid_argument("a plane is smaller than its frame");
  }
  return {bytes.data(), stride};
}

void fill_rgb(const Bytes& y, int64_t y_stride, const Bytes& u, int64_t u_stride, const Bytes& v,
              int64_t v_stride, bool is_half_wide, bool is_half_high, double red_weight, double blue_weight,
              bool is_full_range, const Pixels& out) {
  const int64_t height = out.shape(0), width = out.shape(1);
  YuvFrame frame{{},           {},           {},         width,       height,
                 is_half_wide, is_half_high, red_weight, blue_weight, is_full_range};
  frame.y = plane_of(y, y_stride, width, height);
  frame.u = plane_of(u, u_stride, frame.chroma_width(), frame.chroma_height());
  frame.v = plane_of(v, v_stride, frame.chroma_width(), frame.chroma_height());
  yuv_to_rgb(frame, out.data());
}

void bind(nb::module_ module) {
  module.def("yuv_to_rgb", &fill_rgb, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil());
}

const Submodule submodule("video", bind);

}  // namespace
}  // namespace tensoryard::image
