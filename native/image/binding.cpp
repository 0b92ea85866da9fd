#include "../binding.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <stdexcept>

#include "jpeg/decoder.h"
#include "kernels.h"
#include "render.h"

namespace tensoryard {
namespace {

using LookupArray = nb::ndarray<const uint8_t, nb::shape<3, 256, -1>, nb::c_contig, nb::device::cpu>;
using Failures = std::vector<std::pair<size_t, std::string>>;

// Holds a 12-megapixel photo. Pages that no image has needed are never touched, and cost nothing.
constexpr size_t kScratchPerThread = 48 << 20;

// Call it after the work too, to free what a huge image took beyond that.
image::Scratch& cleared_scratch() {
  thread_local image::Scratch scratch(kScratchPerThread);
  scratch.clear();
  return scratch;
}

template <typename Record>
std::span<const Record> records(const Vector<const uint8_t>& bytes) {
  if (bytes.size() == 0) return {};
  if (bytes.size() % sizeof(Record) != 0 ||
      reinterpret_cast<uintptr_t>(bytes.data()) % alignof(Record) != 0) {
    throw std::invalid_argument("jobs and edits must be aligned arrays of JOB and EDIT");
  }
  return {reinterpret_cast<const Record*>(bytes.data()), bytes.size() / sizeof(Record)};
}

Failures render(const Vector<const uint8_t>& job_bytes, const Vector<const uint8_t>& edit_bytes,
                const std::optional<LookupArray>& table) {
  const auto jobs = records<image::Job>(job_bytes);
  const auto edits = records<image::Edit>(edit_bytes);
  const size_t edits_per_job = jobs.empty() ? 0 : edits.size() / jobs.size();
  if (edits_per_job * jobs.size() != edits.size()) {
    throw std::invalid_argument("edits must have one row per job");
  }
  image::Lookup lookup;
  if (table) {
    const size_t item_size = table->shape(2);
    if (!std::has_single_bit(item_size) || item_size > 8) {
      throw std::invalid_argument("lookup items must have 1, 2, 4 or 8 bytes");
    }
    lookup = {table->data(), static_cast<int64_t>(item_size)};
  }

  Failures failures;
  for (size_t i = 0; i < jobs.size(); ++i) {
    try {
      image::render(jobs[i], edits.subspan(i * edits_per_job, edits_per_job), lookup, cleared_scratch());
    } catch (const std::invalid_argument& error) {
      failures.emplace_back(i, error.what());
    } catch (const std::bad_alloc&) {
      failures.emplace_back(i, "there is not enough memory for the image");
    }
  }
  cleared_scratch();
  return failures;
}

std::optional<nb::bytes> scan_jpeg(const Vector<const uint8_t>& file) {
  const auto index = [&] {
    nb::gil_scoped_release released;
    auto found = image::scan_jpeg({file.data(), file.size()}, cleared_scratch());
    cleared_scratch();
    return found;
  }();
  if (!index) return std::nullopt;
  return nb::bytes(index->data(), index->size());
}

#ifdef TENSORYARD_AVX2
// For tests: the samples of each plane that the seek-index decoder finds for a rectangle, as rows of bytes.
std::vector<nb::bytes> decode_planes(const Vector<const uint8_t>& file, const Vector<const uint8_t>& index,
                                     std::array<int64_t, 2> size, std::array<int64_t, 4> rect) {
  std::vector<nb::bytes> planes;
  if (!image::use_avx2()) throw std::runtime_error("the seek-index decoder needs AVX2");
  const auto [left, top, width, height] = rect;
  const image::Picture picture =
      image::jpeg::decode_with_index({file.data(), file.size()}, {index.data(), index.size()},
                                     {size[0], size[1]}, {left, top, width, height}, cleared_scratch());
  for (int p = 0; p < picture.plane_count(); ++p) {
    const int across = p > 0 && picture.half_width ? 2 : 1, down = p > 0 && picture.half_height ? 2 : 1;
    std::vector<uint8_t> samples;
    for (int64_t y = top / down; y < image::divide_up(top + height, down); ++y) {
      samples.insert(samples.end(), picture.planes[p].at(left / across, y),
                     picture.planes[p].at(image::divide_up(left + width, across), y));
    }
    planes.emplace_back(samples.data(), samples.size());
  }
  return planes;
}
#endif

}  // namespace

static void bind_images(nb::module_ module) {
  module.def("render", &render, nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def("scan_jpeg", &scan_jpeg);
  module.def("kernel_counts", &image::kernel_counts);
  module.def("force_portable", &image::force_portable);
  module.def("use_avx2", &image::use_avx2);
#ifdef TENSORYARD_AVX2
  module.def("decode_planes", &decode_planes);
#endif
}

static const Submodule submodule("images", bind_images);

}  // namespace tensoryard
