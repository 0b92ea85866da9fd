#include "../binding.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <deque>
#include <stdexcept>

#include "checks.h"
#include "instances.h"
#include "jpeg/decoder.h"
#include "kernels.h"
#include "mix.h"
#include "patches.h"
#include "render.h"

namespace tensoryard {
namespace {

using Failures = std::vector<std::pair<size_t, std::string>>;

// Holds a 12-megapixel photo. Pages that no image has needed are never touched, and cost nothing.
constexpr size_t kScratchPerThread = 48 << 20;

// Call it after the work too, to free what a huge image took beyond that.
image::Scratch& cleared_scratch() {
  thread_local image::Scratch scratch(kScratchPerThread);
  scratch.clear();
  return scratch;
}

// The memory of a contiguous array. Asking for no more than this takes far less time with the GIL than an
// nb::ndarray does.
class Buffer {
 public:
  explicit Buffer(nb::handle array, int flags = PyBUF_ND) {
    if (PyObject_GetBuffer(array.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  const Py_buffer* operator->() const { return &view_; }

  template <typename Record>
  std::span<const Record> records() const {
    if (view_.len == 0) return {};
    image::require(
        view_.len % sizeof(Record) == 0 && reinterpret_cast<uintptr_t>(view_.buf) % alignof(Record) == 0,
        "an array is not aligned, or not of the records that job.h describes");
    return {static_cast<const Record*>(view_.buf), view_.len / sizeof(Record)};
  }

 private:
  Py_buffer view_;
};

// Python's steps: pairs whose second item has a row for each job. Those from `first_row` on are used.
class StepRows {
 public:
  StepRows(nb::handle steps, size_t first_row, size_t jobs) {
    for (nb::handle step : steps) {
      const image::Steps rows = buffers_.emplace_back(step[1]).records<image::Step>();
      image::require(first_row <= rows.size() && jobs <= rows.size() - first_row,
                     "a step must have one row per job");
      steps_.push_back(rows.subspan(first_row));
    }
  }

  image::Steps of_job(size_t job, image::Scratch& scratch) const {
    image::Step* const program = scratch.take<image::Step>(steps_.size());
    size_t length = 0;
    for (const image::Steps& rows : steps_) {
      if (rows[job].kind != image::StepKind::kSkip) program[length++] = rows[job];
    }
    return {program, length};
  }

 private:
  std::deque<Buffer> buffers_;
  std::vector<image::Steps> steps_;
};

// The jobs of one output column: the same number for each image, one after the other. Python gives the steps,
// the row in them of the first job, the arrays to fill, and the lookup, the statistics or None.
class Column {
 public:
  Column(nb::handle parts, size_t images, bool rgb) {
    if (!parts[3].is_none()) rgb ? read_lookup(parts[3]) : read_statistics(parts[3]);
    for (nb::handle array : parts[2])
      add_targets(buffers_.emplace_back(array, PyBUF_CONTIG), rgb && !lookup_.planar);
    views_ = targets_.size() / images;
    image::require(views_ * images == targets_.size(), "each source must have as many targets");
    steps_.emplace(parts[0], nb::cast<size_t>(parts[1]), targets_.size());
  }

  void add_jobs(size_t image, std::vector<image::Job>& jobs, image::Scratch& scratch) const {
    for (size_t job = image * views_; job < (image + 1) * views_; ++job)
      jobs.push_back({steps_->of_job(job, scratch), targets_[job], lookup_, statistics_});
  }

 private:
  // The table, its NumberType, its statistics or an empty array, and whether it writes planes.
  void read_lookup(nb::handle parts) {
    const auto table = buffers_.emplace_back(parts[0]).records<uint8_t>();
    const auto statistics = buffers_.emplace_back(parts[2]).records<float>();
    const size_t levels = image::kRgb * 256, item_size = table.size() / levels;
    image::require(std::has_single_bit(item_size) && item_size <= 8,
                   "lookup items must have 1, 2, 4 or 8 bytes");
    lookup_ = {table.data(), static_cast<int64_t>(item_size), image::NumberType{nb::cast<int64_t>(parts[1])},
               statistics.size() == 2 * image::kRgb ? statistics.data() : nullptr, nb::cast<bool>(parts[3])};
  }

  void read_statistics(nb::handle parts) {
    statistics_ = {buffers_.emplace_back(parts[0]).records<image::Statistics::OfPlane>(),
                   image::NumberType{nb::cast<int64_t>(parts[1])}};
  }

  // From an array of (N, H, W, 3), or of (N, ..., H, W) for planes.
  void add_targets(const Buffer& array, bool channels_last) {
    image::require(array->ndim >= 3, "an output must be an array of images");
    const Py_ssize_t* const sides = array->shape + (channels_last ? 1 : array->ndim - 2);
    for (int64_t i = 0, count = array->shape[0]; i < count; ++i) {
      const int64_t bytes = array->len / count;
      targets_.push_back({reinterpret_cast<int64_t>(array->buf) + i * bytes, bytes, {sides[1], sides[0]}});
    }
  }

  std::deque<Buffer> buffers_;
  std::optional<StepRows> steps_;
  std::vector<image::Target> targets_;
  size_t views_;
  image::Lookup lookup_;
  image::Statistics statistics_;
};

// With `tile_steps`, each `tile_count` sources make one mosaic. A failure names a source.
Failures render(nb::handle source_array, nb::list column_parts, size_t tile_count, nb::list tile_steps) {
  const Buffer source_buffer(source_array);
  const auto sources = source_buffer.records<image::Source>();
  if (sources.empty()) return {};
  image::require(tile_count > 0 && sources.size() % tile_count == 0, "each mosaic must have as many tiles");
  const bool joined = tile_steps.size() > 0, rgb = sources[0].content == image::Content::kRgb;
  const StepRows steps(tile_steps, 0, sources.size());
  std::deque<Column> columns;
  for (nb::handle parts : column_parts) columns.emplace_back(parts, sources.size() / tile_count, rgb);

  const GilReleased released;
  Failures failures;
  std::vector<image::Job> jobs;
  std::vector<image::Tile> tiles;
  for (size_t i = 0; i < sources.size(); i += tile_count) {
    try {
      image::Scratch& scratch = cleared_scratch();
      jobs.clear();
      for (const Column& column : columns) column.add_jobs(i / tile_count, jobs, scratch);
      if (!joined) {
        image::render(sources[i], jobs, scratch);
        continue;
      }
      tiles.clear();
      for (size_t k = i; k < i + tile_count; ++k) tiles.push_back({sources[k], steps.of_job(k, scratch)});
      for (const image::Job& job : jobs) image::render_mosaic(tiles, job, scratch);
    } catch (const image::TileError& error) {
      failures.emplace_back(i + error.tile, error.what());
    } catch (const std::invalid_argument& error) {
      failures.emplace_back(i, error.what());
    } catch (const std::bad_alloc&) {
      failures.emplace_back(i, "there is not enough memory for the image");
    }
  }
  cleared_scratch();
  return failures;
}

nb::bytes encode_instances(
    const nb::ndarray<const uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>& masks) {
  const auto stored = [&] {
    const GilReleased released;
    const int64_t* const shape = masks.shape_ptr();
    return image::encode_instances(masks.data(), shape[0], {shape[2], shape[1]});
  }();
  return nb::bytes(stored.data(), stored.size());
}

// `images` is the bytes of (B, planes, H, W) pixels, and the other arrays have a row for each pair.
void mix_pairs(const nb::ndarray<uint8_t, nb::ndim<5>, nb::c_contig, nb::device::cpu>& images, int64_t type,
               const Vector<const double>& weights,
               const nb::ndarray<const int64_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>& boxes) {
  image::require(weights.size() == images.shape(0) / 2 && boxes.shape(0) == weights.size(),
                 "each pair needs one weight and one box");
  const int64_t* const shape = images.shape_ptr();
  const image::BatchLayout layout{shape[1], {shape[3], shape[2]}, shape[4], image::NumberType{type}};
  for (size_t pair = 0; pair < boxes.shape(0); ++pair) {
    uint8_t* const first = images.data() + 2 * pair * layout.image_bytes();
    image::mix_pair(first, first + layout.image_bytes(), layout, weights(pair),
                    {boxes(pair, 0), boxes(pair, 1), boxes(pair, 2), boxes(pair, 3)});
  }
}

using Pixels = nb::ndarray<const uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>;

void write_patches(const std::vector<Pixels>& images,
                   const nb::ndarray<const float, nb::shape<3, 256>, nb::c_contig, nb::device::cpu>& table,
                   const nb::ndarray<float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& out,
                   const Vector<const int64_t>& firsts, int64_t patch, int64_t merge, int64_t frames,
                   bool channels_first) {
  image::require(firsts.size() == images.size(), "each image needs a first row");
  image::require(out.shape(1) == 3.0 * frames * patch * patch, "the rows of the output are not patches");
  const GilReleased released;
  for (size_t i = 0; i < images.size(); ++i) {
    const int64_t* const shape = images[i].shape_ptr();
    image::write_patches(images[i].data(), {shape[1], shape[0]}, {patch, merge, frames, channels_first},
                         table.data(), {out.data(), out.size()}, firsts(i));
  }
}

void read_sizes(const Vector<const int64_t>& addresses, const Vector<const int64_t>& lengths,
                const nb::ndarray<int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>& shapes) {
  image::require(addresses.size() == lengths.size() && shapes.shape(0) == lengths.size(),
                 "each file needs one row");
  for (size_t i = 0; i < lengths.size(); ++i) {
    const image::Size size = image::size_of_file(image::bytes_at(addresses(i), lengths(i)));
    shapes(i, 0) = size.height, shapes(i, 1) = size.width;
  }
}

std::optional<nb::bytes> scan_jpeg(const Vector<const uint8_t>& file) {
  const auto index = [&] {
    const GilReleased released;
    auto found = image::scan_jpeg({file.data(), file.size()}, cleared_scratch());
    cleared_scratch();
    return found;
  }();
  if (!index) return std::nullopt;
  return nb::bytes(index->data(), index->size());
}

// For tests: the samples of each plane that the seek-index decoder finds for a rectangle, as rows of bytes.
std::vector<nb::bytes> decode_planes(const Vector<const uint8_t>& file, const Vector<const uint8_t>& index,
                                     std::array<int64_t, 2> size, std::array<int64_t, 4> rect) {
  std::vector<nb::bytes> planes;
  if (!image::jpeg::has_lanes()) throw std::runtime_error("this instruction set has no seek-index decoder");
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

}  // namespace

static void bind_images(nb::module_ module) {
  module.def("render", &render);
  module.def("mix_pairs", &mix_pairs, nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg(), WithoutGil());
  module.def("encode_instances", &encode_instances);
  module.def("read_sizes", &read_sizes, nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil());
  module.def("write_patches", &write_patches, nb::arg().noconvert(), nb::arg(), nb::arg().noconvert(),
             nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("scan_jpeg", &scan_jpeg);
  module.def("kernel_counts", &image::kernel_counts);
  module.def("instruction_sets", &instruction_sets);
  module.def("use_instruction_set", &use_instruction_set);
  module.def("decode_planes", &decode_planes);
}

static const Submodule submodule("images", bind_images);

}  // namespace tensoryard
