#include "placement.h"

#include <algorithm>

#include "checks.h"
#include "clipping.h"
#include "jpeg/upsample.h"
#include "kernels.h"

namespace tensoryard::image {
namespace {

Axis whole_axis(int64_t length) { return {0, length, length, 0, length, false}; }

// Narrows a window, pasted at `paste`, to what a crop of the canvas keeps. Returns where it is pasted then.
int64_t crop_axis(Axis& axis, int64_t paste, int64_t start, int64_t length) {
  paste -= start;
  const int64_t cut_before = std::clamp<int64_t>(-paste, 0, axis.window_length);
  const int64_t cut_after =
      std::clamp<int64_t>(paste + axis.window_length - length, 0, axis.window_length - cut_before);
  axis.window_start += axis.reversed ? cut_after : cut_before;
  axis.window_length -= cut_before + cut_after;
  return std::clamp<int64_t>(paste, 0, length);
}

void resize_axis(Axis& axis, int64_t length) {
  axis = {axis.window_start, axis.window_length, length, 0, length, axis.reversed};
}

// The same work on an image of `length` that is stored backwards.
void mirror_axis(Axis& axis, int64_t length) {
  axis.box_start = length - axis.box_start - axis.box_length;
  axis.window_start = axis.resized - axis.window_start - axis.window_length;
  axis.reversed = !axis.reversed;
}

// The pixels of `surface`, as the rectangle of a larger image that starts at (left, top).
Picture placed(const Surface& surface, int64_t left, int64_t top) {
  return {Layout::kInterleavedRgb, {{surface.data, left, top, surface.stride, kRgb}}};
}

}  // namespace

Placement::Placement(Size stored, int64_t orientation, Steps& steps, Scratch& scratch)
    : stored_(stored),
      canvas_(orientation >= 5 ? Size{stored.height, stored.width} : stored),
      x_(whole_axis(canvas_.width)),
      y_(whole_axis(canvas_.height)),
      pasted_{0, 0, canvas_.width, canvas_.height} {
  while (!steps.empty() && fold(steps.front())) steps = steps.subspan(1);
  check_pixel_count(canvas_);
  if (pasted_.empty()) return;
  turn(orientation);
  if (scaled()) {
    filters_ = make_filters(scratch);
    const Filter &across = filters_.horizontal, &down = filters_.vertical;
    region_ = {across.begin, down.begin, across.end - across.begin, down.end - down.begin};
  } else {
    region_ = {x_.box_start + x_.window_start, y_.box_start + y_.window_start, x_.window_length,
               y_.window_length};
  }
}

bool Placement::can_start_with(const Step& step) {
  if (step.kind == StepKind::kPad) return Padding{step.mode} == Padding::kConstant;
  if (step.kind == StepKind::kResize) return Interpolation{step.mode} != Interpolation::kNearest;
  return step.moves_pixels() && step.kind != StepKind::kWarp;
}

bool Placement::fold(const Step& step) {
  switch (step.kind) {
    case StepKind::kSkip:
      return true;
    case StepKind::kCrop:
      crop(step.rect);
      return true;
    case StepKind::kPad:
      if (!can_start_with(step)) return false;
      if (padded_ && fill_ != colour_of(step)) return false;
      padded_ = true, fill_ = colour_of(step);
      crop(step.rect);
      return true;
    case StepKind::kResize:
      if (resized_ || padded_ || !can_start_with(step)) return false;
      interpolation_ = Interpolation{step.mode};
      resized_ = true, canvas_ = step.rect.size();
      pasted_ = {0, 0, canvas_.width, canvas_.height};
      resize_axis(x_, canvas_.width);
      resize_axis(y_, canvas_.height);
      return true;
    case StepKind::kMirror:
      x_.reversed = !x_.reversed;
      pasted_.left = canvas_.width - pasted_.left - pasted_.width;
      return true;
    case StepKind::kUpsideDown:
      y_.reversed = !y_.reversed;
      pasted_.top = canvas_.height - pasted_.top - pasted_.height;
      return true;
    default:
      return false;
  }
}

void Placement::crop(const Rect& rect) {
  const int64_t left = crop_axis(x_, pasted_.left, rect.left, rect.width);
  const int64_t top = crop_axis(y_, pasted_.top, rect.top, rect.height);
  pasted_ = {left, top, x_.window_length, y_.window_length};
  canvas_ = rect.size();
}

// In the coordinates of the stored image, orientation is only the order of writing.
void Placement::turn(int64_t exif) {
  transposed_ = exif >= 5;
  if (transposed_) std::swap(x_, y_);
  if (exif == 2 || exif == 3 || exif == 7 || exif == 8) mirror_axis(x_, stored_.width);
  if (exif == 3 || exif == 4 || exif == 6 || exif == 7) mirror_axis(y_, stored_.height);
}

Filters Placement::make_filters(Scratch& scratch) const {
  return {resize_filter(x_, interpolation_, scratch), resize_filter(y_, interpolation_, scratch)};
}

void Placement::draw(const Picture& picture, const Surface& canvas, Scratch& scratch) const {
  if (pasted_.size() != canvas_) fill(canvas, fill_);
  if (pasted_.empty()) return;
  const Scratch::Loan loan(scratch);
  const Surface out = canvas.part(pasted_);
  if (scaled()) return draw_scaled(picture, out, scratch);
  const bool turned = x_.reversed || y_.reversed || transposed_;
  if (picture.layout != Layout::kInterleavedRgb && !turned) return convert(picture, out, scratch);
  draw_copied(in_rgb(picture, scratch).planes[0], out);
}

void Placement::draw_scaled(const Picture& picture, const Surface& out, Scratch& scratch) const {
  const bool sharp = interpolation_ != Interpolation::kBilinear;
  const auto lobe = [&](const Axis& axis) { return sharp ? divide_up(axis.box_length, axis.resized) : 0; };
  if (!clipping_matters(picture, region_, {lobe(x_), lobe(y_)}))
    return draw_filtered(picture, filters_, out, scratch);

  count_run(Kernel::kClipFirst);
  const Picture rgb = in_rgb(picture, scratch);
  // Pillow takes the upright image's rows first, unless its columns lose over twice as many pixels.
  const int64_t lost[] = {x_.box_length - x_.resized, y_.box_length - y_.resized};
  const bool columns_first = lost[!transposed_] > std::max<int64_t>(2 * lost[transposed_], 0);
  if (!sharp || columns_first != transposed_) return draw_filtered(rgb, filters_, out, scratch);
  const Size half_done{filters_.horizontal.outputs, region_.height};
  check_pixel_count(half_done);
  const Surface between = new_surface(half_done, scratch);
  const Filters across{filters_.horizontal, identity_filter(region_.top, region_.height, scratch)};
  kernels().resize(rgb, across, across, between, scratch);
  const Filters down{identity_filter(0, between.width, scratch), filters_.vertical};
  draw_filtered(placed(between, 0, region_.top), down, out, scratch);
}

Picture Placement::in_rgb(const Picture& picture, Scratch& scratch) const {
  if (picture.layout == Layout::kInterleavedRgb) return picture;
  const Surface rgb = new_surface(region_.size(), scratch);
  convert(picture, rgb, scratch);
  return placed(rgb, region_.left, region_.top);
}

// The region, with the very pixels that libjpeg gives.
void Placement::convert(Picture picture, const Surface& out, Scratch& scratch) const {
  if (picture.half_width) picture = jpeg::upsample_chroma(picture, stored_, region_, scratch);
  kernels().convert_colours(picture, region_, out, scratch);
}

void Placement::draw_copied(const Plane& plane, const Surface& out) const {
  count_run(Kernel::kCopy);
  const uint8_t* first = plane.at(region_.left + (x_.reversed ? region_.width - 1 : 0),
                                  region_.top + (y_.reversed ? region_.height - 1 : 0));
  int64_t step = x_.reversed ? -kRgb : kRgb, stride = y_.reversed ? -plane.stride : plane.stride;
  if (transposed_) std::swap(step, stride);
  copy_pixels(first, step, stride, out);
}

void Placement::draw_filtered(const Picture& picture, const Filters& full, const Surface& out,
                              Scratch& scratch) const {
  Filters chroma = full;
  if (picture.half_width) chroma.horizontal = fold_upsampling(full.horizontal, stored_.width, scratch);
  if (picture.half_height) chroma.vertical = fold_upsampling(full.vertical, stored_.height, scratch);
  if (!transposed_) return kernels().resize(picture, full, chroma, out, scratch);
  const Surface sideways = new_surface({out.height, out.width}, scratch);
  kernels().resize(picture, full, chroma, sideways, scratch);
  copy_pixels(sideways.data, sideways.stride, kRgb, out);
}

}  // namespace tensoryard::image
