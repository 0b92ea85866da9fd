#include "render.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "edits.h"
#include "jpeg/decoder.h"
#include "jpeg/index.h"
#include "jpeg/libjpeg.h"
#include "jpeg/upsample.h"
#include "kernels.h"
#include "resize.h"

namespace tensoryard::image {
namespace {

constexpr int64_t kMaxSide = 1 << 30;  // Coordinates fit 32 bits, and byte counts 64.
constexpr float kMaxAmount = 1e6;      // Edited levels fit 32 bits before they are clamped.

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

bool within(int64_t value, int64_t low, int64_t high) { return low <= value && value <= high; }

bool is_sane(Size size) { return within(size.width, 1, kMaxSide) && within(size.height, 1, kMaxSide); }

bool is_inside(const Rect& rect, Size size) {
  return within(rect.left, 0, size.width) && within(rect.width, 0, size.width - rect.left) &&
         within(rect.top, 0, size.height) && within(rect.height, 0, size.height - rect.top);
}

bool is_empty(const Rect& rect) { return rect.width == 0 || rect.height == 0; }

bool is_transposed(const Job& job) { return job.orientation >= 5; }

Rect pasted(const Job& job) { return {job.paste_left, job.paste_top, job.window.width, job.window.height}; }

void validate(const Job& job, std::span<const Edit> edits) {
  require(is_sane(job.stored) && is_sane(job.resized) && is_sane(job.canvas),
          "a size is not between 1 and 2^30");
  require(within(job.orientation, 1, 8), "the orientation is not between 1 and 8");
  const Size upright = is_transposed(job) ? Size{job.stored.height, job.stored.width} : job.stored;
  require(is_inside(job.box, upright) && !is_empty(job.box), "the crop is empty or outside the image");
  require(is_empty(job.window) || is_inside(job.window, job.resized),
          "the window is outside the resized image");
  require(is_empty(job.window) || is_inside(pasted(job), job.canvas), "the window is outside the canvas");
  require(job.data_size >= 0 && job.index_size >= 0, "a length is negative");
  if (job.encoding == Encoding::kJpeg) {
    require(std::max(job.stored.width, job.stored.height) <= UINT16_MAX, "no JPEG has a side that long");
  } else {
    require(job.encoding == Encoding::kRaw, "the encoding is neither raw nor JPEG");
    require(job.data_size == job.stored.width * job.stored.height * kRgb,
            "the raw pixels do not match the size");
  }
  for (const Edit& edit : edits) {
    require(edit.kind >= EditKind::kNone && edit.kind <= EditKind::kHue, "an edit is of an unknown kind");
    require(std::abs(edit.amount) <= kMaxAmount, "an edit's amount is not between -1e6 and 1e6");
    require(edit.kind != EditKind::kErase ||
                is_inside({edit.left, edit.top, edit.width, edit.height}, job.canvas),
            "the erased rectangle is outside the canvas");
  }
}

// A job in the coordinates of the stored image, where orientation and flip are only the order of writing.
struct Geometry {
  Axis x, y;
  bool transposed;

  explicit Geometry(const Job& job) : transposed(is_transposed(job)) {
    x = {job.box.left, job.box.width, job.resized.width, job.window.left, job.window.width, job.flip != 0};
    y = {job.box.top, job.box.height, job.resized.height, job.window.top, job.window.height, false};
    if (transposed) std::swap(x, y);
    const int64_t exif = job.orientation;
    if (exif == 2 || exif == 3 || exif == 7 || exif == 8) mirror(x, job.stored.width);
    if (exif == 3 || exif == 4 || exif == 6 || exif == 7) mirror(y, job.stored.height);
  }

  bool scaled() const { return x.scaled() || y.scaled(); }

  static void mirror(Axis& axis, int64_t length) {
    axis.box_start = length - axis.box_start - axis.box_length;
    axis.window_start = axis.resized - axis.window_start - axis.window_length;
    axis.reversed = !axis.reversed;
  }
};

Bytes bytes_at(int64_t address, int64_t size) {
  return {reinterpret_cast<const uint8_t*>(address), static_cast<size_t>(size)};
}

Surface new_surface(int64_t width, int64_t height, Scratch& scratch) {
  return {scratch.take<uint8_t>(width * height * kRgb + kPlaneSlack), width, height, width * kRgb};
}

Picture decode(const Job& job, const Rect& region, bool needs_slack, Scratch& scratch) {
  const Bytes data = bytes_at(job.data, job.data_size);
  if (job.encoding == Encoding::kJpeg) {
#ifdef TENSORYARD_AVX2
    if (const Bytes index = bytes_at(job.index, job.index_size);
        jpeg::SeekIndex::is_readable(index) && use_avx2()) {
      count_run(Kernel::kIndexedDecode);
      return jpeg::decode_with_index(data, index, job.stored, region, scratch);
    }
#endif
    count_run(Kernel::kLibjpegDecode);
    return jpeg::decode_with_libjpeg(data, job.stored, region, scratch);
  }
  const Plane raw{data.data(), 0, 0, job.stored.width * kRgb, kRgb};
  const uint8_t* end = raw.at(region.left + region.width, region.top + region.height - 1);
  if (!needs_slack || data.data() + data.size() - end >= kPlaneSlack) return {Layout::kInterleavedRgb, {raw}};
  const Surface copy = new_surface(region.width, region.height, scratch);
  copy_pixels(raw.at(region.left, region.top), kRgb, raw.stride, copy);
  return {Layout::kInterleavedRgb, {{copy.data, region.left, region.top, copy.stride, kRgb}}};
}

void draw_copied(const Plane& plane, const Rect& region, const Geometry& geometry, const Surface& out) {
  count_run(Kernel::kCopy);
  const uint8_t* first = plane.at(region.left + (geometry.x.reversed ? region.width - 1 : 0),
                                  region.top + (geometry.y.reversed ? region.height - 1 : 0));
  int64_t step = geometry.x.reversed ? -kRgb : kRgb,
          stride = geometry.y.reversed ? -plane.stride : plane.stride;
  if (geometry.transposed) std::swap(step, stride);
  copy_pixels(first, step, stride, out);
}

void draw_filtered(const Picture& picture, Size stored, const Filters& full, bool transposed,
                   const Surface& out, Scratch& scratch) {
  Filters chroma = full;
  if (picture.half_width) chroma.horizontal = fold_upsampling(full.horizontal, stored.width, scratch);
  if (picture.half_height) chroma.vertical = fold_upsampling(full.vertical, stored.height, scratch);
  if (!transposed) return resize(picture, full, chroma, out, scratch);
  const Surface sideways = new_surface(out.height, out.width, scratch);
  resize(picture, full, chroma, sideways, scratch);
  copy_pixels(sideways.data, sideways.stride, kRgb, out);
}

void draw_window(const Job& job, const Surface& out, Scratch& scratch) {
  const Geometry geometry(job);
  const Axis &x = geometry.x, &y = geometry.y;
  const auto make_filters = [&] { return Filters{triangle_filter(x, scratch), triangle_filter(y, scratch)}; };
  if (geometry.scaled()) {
    const Filters filters = make_filters();
    const Filter &across = filters.horizontal, &down = filters.vertical;
    const Rect region{across.begin, down.begin, across.end - across.begin, down.end - down.begin};
    return draw_filtered(decode(job, region, true, scratch), job.stored, filters, geometry.transposed, out,
                         scratch);
  }
  const Rect region{x.box_start + x.window_start, y.box_start + y.window_start, x.window_length,
                    y.window_length};
  Picture picture = decode(job, region, false, scratch);
  if (picture.layout == Layout::kInterleavedRgb) return draw_copied(picture.planes[0], region, geometry, out);
  // These filters pass samples through, which leaves the resize kernel to convert and interleave them.
  if (picture.half_width) picture = jpeg::upsample_chroma(picture, job.stored, region, scratch);
  draw_filtered(picture, job.stored, make_filters(), geometry.transposed, out, scratch);
}

}  // namespace

std::optional<std::vector<uint8_t>> scan_jpeg(Bytes file, Scratch& scratch) {
  if (const auto frame = jpeg::read_frame(file)) {
    std::vector<uint8_t> index = jpeg::build_index(*frame, file.size(), scratch);
    if (!index.empty()) {
      jpeg::check_header_with_libjpeg(file);  // CPUs without AVX2 will use it.
      return index;
    }
  }
  if (!jpeg::check_with_libjpeg(file)) return std::nullopt;
  return std::vector<uint8_t>();
}

void render(const Job& job, std::span<const Edit> edits, const Lookup& lookup, Scratch& scratch) {
  validate(job, edits);
  const auto [width, height] = job.canvas;
  auto* const out = reinterpret_cast<uint8_t*>(job.out);
  const Surface canvas =
      lookup.table ? new_surface(width, height, scratch) : Surface{out, width, height, width * kRgb};
  if (job.window.width != width || job.window.height != height) fill(canvas, job.fill);
  if (!is_empty(job.window)) draw_window(job, canvas.part(pasted(job)), scratch);
  for (const Edit& edit : edits) apply(edit, canvas);
  if (lookup.table) look_up(canvas.data, width * height, lookup, out);
}

}  // namespace tensoryard::image
