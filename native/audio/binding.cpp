#include "../binding.h"

#include <stdexcept>

#include "flac.h"
#include "log_mel.h"

namespace tensoryard::audio {
namespace {

template <typename T>
using Matrix = nb::ndarray<T, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void fill_log_mel(const Vector<const float>& samples, int64_t length, const Vector<const float>& window,
                  int64_t hop, const Matrix<const float>& filters, const Matrix<float>& out) {
  const Job job{{samples.data(), samples.size()}, length, {window.data(), window.size()}, hop,
                filters.data(), out.shape(0), out.shape(1), out.data()};
  if (length < std::ssize(job.samples) || hop < 1 || job.window.empty() || filters.shape(0) != job.mels ||
      filters.shape(1) != job.bins()) {
    throw std::invalid_argument("the arguments of log_mel do not fit together");
  }
  log_mel(job);
}

bool fill_from_flac(const Vector<const uint8_t>& file, const Vector<float>& out) {
  return decode_flac({file.data(), file.size()}, {out.data(), out.size()});
}

void bind(nb::module_ module) {
  module.def("decode_flac", &fill_from_flac, nb::arg(), nb::arg().noconvert(), WithoutGil());
  module.def("log_mel", &fill_log_mel, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             nb::arg().noconvert(), WithoutGil());
}

const Submodule submodule("audio", bind);

}  // namespace
}  // namespace tensoryard::audio
