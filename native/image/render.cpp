#include "render.h"

#include <algorithm>

#include "blur.h"
#include "checks.h"
#include "instances.h"
#include "jpeg/decoder.h"
#include "jpeg/index.h"
#include "jpeg/libjpeg.h"
#include "kernels.h"
#include "nearest.h"
#include "output.h"
#include "placement.h"
#include "planes.h"
#include "png_file.h"
#include "warp.h"

namespace tensoryard::image {
namespace {

Rect enclosing(const Rect& a, const Rect& b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  const int64_t left = std::min(a.left, b.left), right = std::max(a.left + a.width, b.left + b.width);
  const int64_t top = std::min(a.top, b.top), bottom = std::max(a.top + a.height, b.top + b.height);
  return {left, top, right - left, bottom - top};
}

Picture decode(const Source& source, const Rect& region, bool needs_slack, Scratch& scratch) {
  const Bytes data = bytes_at(source.data, source.data_size);
  if (source.encoding == Encoding::kJpeg || (source.encoding == Encoding::kOther && jpeg::is_jpeg(data)))
    return jpeg::decode(data, bytes_at(source.index, source.index_size), source.stored(), region, scratch);
  if (source.encoding == Encoding::kOther) return decode_png(source, region.top + region.height, scratch);
  const Plane raw{data.data(), 0, 0, source.width * kRgb, kRgb};
  const uint8_t* end = raw.at(region.left + region.width, region.top + region.height - 1);
  if (!needs_slack || data.data() + data.size() - end >= kPlaneSlack) return {Layout::kInterleavedRgb, {raw}};
  const Surface copy = new_surface(region.size(), scratch);
  copy_pixels(raw.at(region.left, region.top), kRgb, raw.stride, copy);
  return {Layout::kInterleavedRgb, {{copy.data, region.left, region.top, copy.stride, kRgb}}};
}

// Whether a step writes a new canvas. The others change the one that there is.
bool makes_canvas(const Step& step) {
  return step.moves_pixels() || step.kind == StepKind::kBlur || step.is(Edit::kSharpness) ||
         step.is(Edit::kBoxBlur);
}

void draw_nearest(const Surface& source, const Step& step, const Surface& out) {
  const Grid<Colour> grid{source.data, source.size()};
  auto* const pixels = reinterpret_cast<Colour*>(out.data);
  if (!Selection::can_fold(step)) return warp_nearest(grid, step, colour_of(step), pixels);
  Selection selection(source.size());
  selection.fold(step);
  selection.draw(grid, colour_of(step), pixels);
}

// For a step that makes a canvas, and that no Placement takes.
void draw_step(const Surface& source, const Step& step, const Surface& out, Scratch& scratch) {
  const double* const values = step.values;
  if (step.kind == StepKind::kBlur) return blur(source, values[0], values[1], step.rect.size(), out, scratch);
  if (step.is(Edit::kBoxBlur)) return box_blur(source, values[0], out, scratch);
  if (step.is(Edit::kSharpness)) return sharpen(source, values[0], out);
  const bool smooth = step.kind == StepKind::kWarp && Interpolation{step.mode} != Interpolation::kNearest;
  smooth ? warp(source, step, out, scratch) : draw_nearest(source, step, out);
}

// One job on its way from the decoded picture to its target.
class Run {
 public:
  Run(const Source& source, const Job& job, Scratch& scratch)
      : job_(job),
        steps_(job.steps.begin(), std::ranges::find_if(job.steps, &Step::follows_lookup)),
        after_lookup_(job.steps.subspan(steps_.size())),
        first_(source.stored(), source.orientation, steps_, scratch) {}

  const Placement& first() const { return first_; }

  void finish(const Picture& picture, Scratch& scratch) {
    const Scratch::Loan loan(scratch);
    canvas_ = new_canvas(first_.size(), scratch);
    first_.draw(picture, canvas_, scratch);
    take_other_steps(scratch);
  }

  // From an image that nobody else needs, which can then serve as the first canvas.
  void finish(const Surface& spare, Scratch& scratch) {
    if (!first_.changes_nothing() || std::ranges::none_of(steps_, makes_canvas))
      return finish(spare.picture(), scratch);
    canvas_ = spare;
    take_other_steps(scratch);
  }

 private:
  void take_other_steps(Scratch& scratch) {
    while (!steps_.empty()) advance(scratch);
    if (job_.lookup.table) write_output(canvas_, job_, after_lookup_, scratch);
  }

  uint8_t* out() const { return reinterpret_cast<uint8_t*>(job_.target.address); }

  void advance(Scratch& scratch) {
    const Step& step = steps_.front();
    const Surface before = canvas_;
    if (Placement::can_start_with(step)) {
      const Placement placement(before.size(), 1, steps_, scratch);
      canvas_ = new_canvas(placement.size(), scratch);
      return placement.draw(before.picture(), canvas_, scratch);
    }
    steps_ = steps_.subspan(1);
    if (step.kind == StepKind::kErase) return fill(canvas_.part(step.rect), colour_of(step));
    if (step.kind == StepKind::kSkip) return;
    if (!makes_canvas(step)) return kernels().edit_colours(step, canvas_);
    canvas_ = new_canvas(step.moves_pixels() ? step.rect.size() : before.size(), scratch);
    draw_step(before, step, canvas_, scratch);
  }

  // The last canvas of a job without a lookup is the target itself.
  Surface new_canvas(Size size, Scratch& scratch) const {
    check_pixel_count(size);
    if (job_.lookup.table || std::ranges::any_of(steps_, makes_canvas)) return new_surface(size, scratch);
    return {out(), size.width, size.height, size.width * kRgb};
  }

  const Job& job_;
  Steps steps_;  // Those still to do before the lookup.
  Steps after_lookup_;
  Placement first_;
  Surface canvas_{};
};

void render_rgb(const Source& source, std::span<const Job> jobs, Scratch& scratch) {
  std::vector<Run> runs;
  Rect region{};
  bool needs_slack = false;
  for (const Job& job : jobs) {
    const Placement& first = runs.emplace_back(source, job, scratch).first();
    region = enclosing(region, first.region());
    needs_slack |= first.scaled();
  }
  const Picture picture = region.empty() ? Picture{} : decode(source, region, needs_slack, scratch);
  for (Run& run : runs) run.finish(picture, scratch);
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

Size size_of_file(Bytes file) { return is_png(file) ? png_size(file) : jpeg::frame_size(file); }

void render_spare(const Source& source, const Job& job, Scratch& scratch) {
  if (source.content != Content::kRgb) return render(source, {&job, 1}, scratch);
  check_job(job, source);
  const Surface spare{reinterpret_cast<uint8_t*>(source.data), source.width, source.height,
                      source.width * kRgb};
  Run(source, job, scratch).finish(spare, scratch);
}

void render(const Source& source, std::span<const Job> jobs, Scratch& scratch) {
  check_source(source);
  for (const Job& job : jobs) check_job(job, source);
  if (source.content == Content::kRgb) return render_rgb(source, jobs, scratch);
  check_pixel_count(source.stored());
  if (source.content != Content::kInstances) return render_planes(source, jobs, scratch);
  for (const Job& job : jobs) render_instances(source, job, scratch);
}

}  // namespace tensoryard::image
