#include "../binding.h"

#include <stdexcept>

#include "image/yuv.h"

namespace tensoryard::image {
namespace {

using Pixels = nb::ndarray<uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

YuvFrame::Plane plane_of(const Vector<const uint8_t>& bytes, int64_t stride, int64_t width, int64_t height) {
  const int64_t size = bytes.size();
  if (stride < width || stride > size || (height - 1) * stride + width > size) {
    throw std::invalid_argument("a plane is smaller than its frame");
  }
  return {bytes.data(), stride};
}

void fill_rgb(const Vector<const uint8_t>& y, int64_t y_stride, const Vector<const uint8_t>& u,
              int64_t u_stride, const Vector<const uint8_t>& v, int64_t v_stride, double red_weight,
              double blue_weight, bool is_full_range, const Pixels& out) {
  const int64_t height = out.shape(0), width = out.shape(1);
  const int64_t across = (width + 1) / 2, down = (height + 1) / 2;
  yuv_to_rgb({plane_of(y, y_stride, width, height), plane_of(u, u_stride, across, down),
              plane_of(v, v_stride, across, down), width, height, red_weight, blue_weight, is_full_range},
             out.data());
}

void bind(nb::module_ module) {
  module.def("yuv_to_rgb", &fill_rgb, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil());
}

const Submodule submodule("video", bind);

}  // namespace
}  // namespace tensoryard::image
