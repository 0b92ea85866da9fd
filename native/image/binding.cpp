#include "../binding.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <stdexcept>

#include "checks.h"
#include "jpeg/decoder.h"
#include "kernels.h"
#include "mix.h"
#include "render.h"

namespace tensoryard {
namespace {

using LookupArray = nb::ndarray<const uint8_t, nb::shape<3, 256, -1>, nb::c_contig, nb::device::cpu>;
using StatisticsArray = nb::ndarray<const float, nb::shape<2, 3>, nb::c_contig, nb::device::cpu>;
using RecordArray = Vector<const uint8_t>;  // The bytes of a structured array.
using ColumnArrays = std::tuple<std::vector<RecordArray>, RecordArray, std::optional<LookupArray>, int64_t,
                                std::optional<StatisticsArray>>;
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
std::span<const Record> records(const RecordArray& bytes) {
  if (bytes.size() == 0) return {};
  image::require(
      bytes.size() % sizeof(Record) == 0 && reinterpret_cast<uintptr_t>(bytes.data()) % alignof(Record) == 0,
      "sources, steps and targets must be aligned arrays of SOURCE, STEP and TARGET");
  return {reinterpret_cast<const Record*>(bytes.data()), bytes.size() / sizeof(Record)};
}

// The jobs of one output column: the same number for each source, one after the other.
class Column {
 public:
  Column(const ColumnArrays& arrays, size_t sources) {
    const auto& [steps, targets, table, type, statistics] = arrays;
    targets_ = records<image::Target>(targets);
    views_ = targets_.size() / sources;
    image::require(views_ * sources == targets_.size(), "each source must have as many targets");
    for (const RecordArray& step : steps) {
      steps_.push_back(records<image::Step>(step));
      image::require(steps_.back().size() == targets_.size(), "a step must have one row per job");
    }
    if (!table) return;
    lookup_ = {table->data(), static_cast<int64_t>(table->shape(2)), image::NumberType{type},
               statistics ? statistics->data() : nullptr};
    image::require(std::has_single_bit(table->shape(2)) && lookup_.item_size <= 8,
                   "lookup items must have 1, 2, 4 or 8 bytes");
  }

  void add_jobs(size_t source, std::vector<image::Job>& jobs, image::Scratch& scratch) const {
    for (size_t row = source * views_; row < (source + 1) * views_; ++row) {
      image::Step* const program = scratch.take<image::Step>(steps_.size());
      size_t length = 0;
      for (const image::Steps& step : steps_) {
        if (step[row].kind != image::StepKind::kSkip) program[length++] = step[row];
      }
      jobs.push_back({{program, length}, lookup_, targets_[row]});
    }
  }

 private:
  std::vector<image::Steps> steps_;
  std::span<const image::Target> targets_;
  size_t views_;
  image::Lookup lookup_;
};

// The sources are RGB images, or masks if `mask_item_size` is not 0.
Failures render(const RecordArray& source_bytes, const std::vector<ColumnArrays>& column_arrays,
                int64_t mask_item_size) {
  const auto sources = records<image::Source>(source_bytes);
  if (sources.empty()) return {};
  const GilReleased released;
  std::vector<Column> columns;
  for (const ColumnArrays& arrays : column_arrays) columns.emplace_back(arrays, sources.size());

  Failures failures;
  std::vector<image::Job> jobs;
  for (size_t i = 0; i < sources.size(); ++i) {
    try {
      image::Scratch& scratch = cleared_scratch();
      jobs.clear();
      for (const Column& column : columns) column.add_jobs(i, jobs, scratch);
      if (mask_item_size == 0) {
        image::render(sources[i], jobs, scratch);
      } else {
        image::render_mask(sources[i], jobs, mask_item_size, scratch);
      }
    } catch (const std::invalid_argument& error) {
      failures.emplace_back(i, error.what());
    } catch (const std::bad_alloc&) {
      failures.emplace_back(i, "there is not enough memory for the image");
    }
  }
  cleared_scratch();
  return failures;
}

// `images` is the bytes of (B, planes, H, W) pixels, and the other arrays have a row for each pair.
void mix_pairs(const nb::ndarray<uint8_t, nb::ndim<5>, nb::c_contig, nb::device::cpu>& images, int64_t type,
               const Vector<const double>& weights, const RecordArray& box_bytes) {
  const auto boxes = records<image::Rect>(box_bytes);
  image::require(weights.size() == images.shape(0) / 2 && boxes.size() == weights.size(),
                 "each pair needs one weight and one box");
  const int64_t* const shape = images.shape_ptr();
  const image::BatchLayout layout{shape[1], {shape[3], shape[2]}, shape[4], image::NumberType{type}};
  for (size_t pair = 0; pair < boxes.size(); ++pair) {
    uint8_t* const first = images.data() + 2 * pair * layout.image_bytes();
    image::mix_pair(first, first + layout.image_bytes(), layout, weights(pair), boxes[pair]);
  }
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
  module.def("render", &render);
  module.def("mix_pairs", &mix_pairs, nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg(), WithoutGil());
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
