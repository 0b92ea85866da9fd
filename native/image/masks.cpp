// A mask is one plane of numbers, so every step takes the nearest pixel.
#include "checks.h"
#include "kernels.h"
#include "nearest.h"
#include "numbers.h"
#include "png_file.h"
#include "render.h"

namespace tensoryard::image {
namespace {

template <typename Item>
Item fill_of(const Step& step) {
  return static_cast<int64_t>(std::abs(step.fill[0]) < 0x1p63 ? step.fill[0] : 0);
}

// The steps up to the first that turns, erases, or needs a second fill value.
template <typename Item>
struct Stage {
  Stage(Size size, Steps& steps) : selection(size) {
    bool filled = false;
    for (; !steps.empty() && Selection::can_fold(steps.front()); steps = steps.subspan(1)) {
      const Step& step = steps.front();
      if (step.kind == StepKind::kPad || step.kind == StepKind::kWarp) {
        if (filled && fill != fill_of<Item>(step)) break;
        filled = true, fill = fill_of<Item>(step);
      }
      selection.fold(step);
    }
  }

  Selection selection;
  Item fill = 0;
};

template <typename Item>
class MaskRun {
 public:
  MaskRun(Size size, const Job& job) : job_(job), steps_(job.steps), first_(size, steps_) {}

  int64_t rows_needed() const { return first_.selection.rows_needed(); }

  template <typename Stored>
  void finish(const Grid<Stored>& stored, Scratch& scratch) {
    const Scratch::Loan loan(scratch);
    draw(first_, stored, scratch);
    while (!steps_.empty()) {
      const Step& step = steps_.front();
      const Grid<Item> before{reinterpret_cast<const uint8_t*>(canvas_), size_};
      if (Selection::can_fold(step)) {
        draw(Stage<Item>(size_, steps_), before, scratch);
        continue;
      }
      steps_ = steps_.subspan(1);
      if (step.kind == StepKind::kWarp) {
        start_canvas(step.rect.size(), scratch);
        warp_nearest(before, step, fill_of<Item>(step), canvas_);
      } else if (step.kind == StepKind::kErase) {
        for (int64_t y = step.rect.top; y < step.rect.top + step.rect.height; ++y) {
          std::fill_n(canvas_ + y * size_.width + step.rect.left, step.rect.width, fill_of<Item>(step));
        }
      } else {
        require(step.kind == StepKind::kSkip, "a mask has no colours to change");
      }
    }
  }

 private:
  void start_canvas(Size size, Scratch& scratch) {
    check_pixel_count(size_ = size);
    const bool last = std::ranges::none_of(steps_, &Step::moves_pixels);
    canvas_ =
        last ? reinterpret_cast<Item*>(job_.target.address) : scratch.take<Item>(size.width * size.height);
  }

  template <typename In>
  void draw(const Stage<Item>& stage, const Grid<In>& source, Scratch& scratch) {
    start_canvas(stage.selection.size(), scratch);
    stage.selection.draw(source, stage.fill, canvas_);
  }

  const Job& job_;
  Steps steps_;  // Those still to do.
  Stage<Item> first_;
  Item* canvas_ = nullptr;
  Size size_{};
};

template <typename Item>
void render_items(const Source& source, std::span<const Job> jobs, Scratch& scratch) {
  const Size size = source.stored();
  std::vector<MaskRun<Item>> runs;
  int64_t rows = 0;
  for (const Job& job : jobs) {
    check_job(job, size);
    rows = std::max(rows, runs.emplace_back(size, job).rows_needed());
  }
  const Bytes data = bytes_at(source.data, source.data_size);
  const bool raw = source.encoding == Encoding::kRaw;
  const Numbers numbers =
      raw ? Numbers{data.data(), sizeof(Item)} : decode_png_numbers(data, size, rows, scratch);
  with_item_type(numbers.item_size, [&]<typename Unsigned>() {
    using Stored = std::conditional_t<sizeof(Unsigned) == 4, int32_t, Unsigned>;
    for (MaskRun<Item>& run : runs) run.finish(Grid<Stored>{numbers.data, size}, scratch);
  });
}

}  // namespace

void render_mask(const Source& source, std::span<const Job> jobs, int64_t item_size, Scratch& scratch) {
  with_item_type(item_size, [&]<typename Item>() {
    check_source(source, sizeof(Item));
    check_pixel_count(source.stored());
    require(source.orientation == 1, "a mask must be stored upright");
    count_run(Kernel::kMask);
    render_items<Item>(source, jobs, scratch);
  });
}

}  // namespace tensoryard::image
