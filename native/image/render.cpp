#include "render.h"

#include <algorithm>

#include "checks.h"
#include "edits.h"
#include "jpeg/decoder.h"
#include "jpeg/index.h"
#include "jpeg/libjpeg.h"
#include "kernels.h"
#include "placement.h"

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
  if (source.encoding == Encoding::kJpeg) {
#ifdef TENSORYARD_AVX2
    if (const Bytes index = bytes_at(source.index, source.index_size);
        jpeg::SeekIndex::is_readable(index) && use_avx2()) {
      count_run(Kernel::kIndexedDecode);
      return jpeg::decode_with_index(data, index, source.stored(), region, scratch);
    }
#endif
    count_run(Kernel::kLibjpegDecode);
    return jpeg::decode_with_libjpeg(data, source.stored(), region, scratch);
  }
  const Plane raw{data.data(), 0, 0, source.width * kRgb, kRgb};
  const uint8_t* end = raw.at(region.left + region.width, region.top + region.height - 1);
  if (!needs_slack || data.data() + data.size() - end >= kPlaneSlack) return {Layout::kInterleavedRgb, {raw}};
  const Surface copy = new_surface(region.size(), scratch);
  copy_pixels(raw.at(region.left, region.top), kRgb, raw.stride, copy);
  return {Layout::kInterleavedRgb, {{copy.data, region.left, region.top, copy.stride, kRgb}}};
}

// One job on its way from the decoded picture to its target.
class Run {
 public:
  Run(const Source& source, const Job& job, Scratch& scratch)
      : job_(job), steps_(job.steps), first_(source.stored(), source.orientation, steps_, scratch) {}

  const Placement& first() const { return first_; }

  void finish(const Picture& picture, Scratch& scratch) {
    const Scratch::Loan loan(scratch);
    Surface canvas = draw(first_, picture, scratch);
    while (!steps_.empty()) {
      if (steps_.front().moves_pixels()) {
        const Placement placement(canvas.size(), 1, steps_, scratch);
        canvas = draw(placement, canvas.picture(), scratch);
      } else {
        apply(steps_.front(), canvas);
        steps_ = steps_.subspan(1);
      }
    }
    if (job_.lookup.table) look_up(canvas.data, canvas.width * canvas.height, job_.lookup, out());
  }

 private:
  uint8_t* out() const { return reinterpret_cast<uint8_t*>(job_.target.address); }

  // The last canvas of a job without a lookup is the target itself.
  Surface draw(const Placement& placement, const Picture& picture, Scratch& scratch) const {
    const auto [width, height] = placement.size();
    const bool in_target = !job_.lookup.table && std::ranges::none_of(steps_, &Step::moves_pixels);
    const Surface canvas =
        in_target ? Surface{out(), width, height, width * kRgb} : new_surface({width, height}, scratch);
    placement.draw(picture, canvas, scratch);
    return canvas;
  }

  const Job& job_;
  Steps steps_;  // Those still to do.
  Placement first_;
};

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

void render(const Source& source, std::span<const Job> jobs, Scratch& scratch) {
  check_source(source, kRgb);
  std::vector<Run> runs;
  Rect region{};
  bool needs_slack = false;
  for (const Job& job : jobs) {
    check_job(job, source.upright());
    const Placement& first = runs.emplace_back(source, job, scratch).first();
    region = enclosing(region, first.region());
    needs_slack |= first.scaled();
  }
  const Picture picture = region.empty() ? Picture{} : decode(source, region, needs_slack, scratch);
  for (Run& run : runs) run.finish(picture, scratch);
}

}  // namespace tensoryard::image
