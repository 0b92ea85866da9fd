#include "plane_program.h"

#include <limits>

#include "checks.h"
#include "numbers.h"

namespace tensoryard::image {

PlaneProgram::PlaneProgram(const Source& source, const Job& job, Scratch& scratch)
    : statistics_(job.statistics.planes),
      may_blend_(source.content == Content::kSamples),
      computes_(is_float(job.type_of_planes(source))) {
  with_number_type(source.type, [&]<typename Number>() {
    if (!std::is_integral_v<Number> || source.type == NumberType::kBool) return;
    lowest_ = static_cast<double>(std::numeric_limits<Number>::lowest());
    highest_ = static_cast<double>(std::numeric_limits<Number>::max());
  });
  bool integers = !is_float(source.type);
  Steps steps = job.steps;
  stages_.push_back(selection_stage(source.upright(), steps));
  while (!steps.empty()) {
    const Step& step = steps.front();
    const Size size = stages_.back().size;
    if (step.kind == StepKind::kSkip || (Selection::can_fold(step) && !blends(step, size))) {
      stages_.push_back(selection_stage(size, steps));
    } else {
      Stage stage{step.moves_pixels() ? step.rect.size() : size, &step};
      check_pixel_count(stage.size);
      stage.blends = blends(step, size), stage.rounds = integers;
      if (step.kind == StepKind::kResize) {
        stage.across = exact_filter(size.width, stage.size.width, Interpolation{step.mode}, scratch);
        stage.down = exact_filter(size.height, stage.size.height, Interpolation{step.mode}, scratch);
      }
      integers &= step.kind != StepKind::kNormalise;
      computes_ |= stage.blends || step.kind >= StepKind::kNoise;
      stages_.push_back(stage);
      steps = steps.subspan(1);
    }
    if (stages_.back().moves()) last_to_move_ = stages_.size() - 1;
  }
}

bool PlaneProgram::blends(const Step& step, Size size) const {
  const bool samples =
      step.kind == StepKind::kWarp || (step.kind == StepKind::kResize && step.rect.size() != size);
  return may_blend_ && samples && Interpolation{step.mode} != Interpolation::kNearest;
}

// Takes the steps up to the first that turns, blends, erases, or needs a second fill.
PlaneProgram::Stage PlaneProgram::selection_stage(Size size, Steps& steps) const {
  Selection selection(size);
  const Step* filled = nullptr;
  for (; !steps.empty(); steps = steps.subspan(1)) {
    const Step& step = steps.front();
    if (step.kind == StepKind::kSkip) continue;
    if (!Selection::can_fold(step) || blends(step, selection.size())) break;
    if (step.kind == StepKind::kPad || step.kind == StepKind::kWarp) {
      if (filled && !std::ranges::equal(filled->fill, step.fill)) break;
      filled = &step;
    }
    selection.fold(step);
  }
  check_pixel_count(selection.size());
  return {selection.size(), filled, std::move(selection)};
}

}  // namespace tensoryard::image
