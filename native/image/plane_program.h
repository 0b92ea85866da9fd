// A job's steps, prepared once and then run on each plane of an image.
#pragma once

#include <bit>
#include <cmath>
#include <optional>
#include <vector>

#include "blend_planes.h"
#include "noise.h"

namespace tensoryard::image {

class PlaneProgram {
 public:
  PlaneProgram(const Source& source, const Job& job, Scratch& scratch);

  int64_t rows_needed() const { return stages_[0].selection->rows_needed(); }  // Of the upright source.
  bool computes() const { return computes_; }  // If so, run() needs an Item of float or double.

  template <typename Stored, typename Item>
  void run(const Grid<Stored>& source, int64_t plane, Item* out, Scratch& scratch) const {
    const Scratch::Loan loan(scratch);
    const auto new_canvas = [&](size_t stage) {
      const Size size = stages_[stage].size;
      return stage == last_to_move_ ? out : scratch.take<Item>(size.width * size.height);
    };
    Item* canvas = new_canvas(0);
    stages_[0].selection->draw(source, fill_of<Item>(stages_[0], plane), canvas);
    for (size_t i = 1; i < stages_.size(); ++i) {
      if (stages_[i].moves()) {
        const Item* const before = canvas;
        canvas = new_canvas(i);
        move(before, stages_[i - 1].size, stages_[i], plane, canvas, scratch);
      } else {
        change(canvas, stages_[i], plane);
      }
    }
  }

 private:
  // Any steps that only choose rows and columns, or one other step.
  struct Stage {
    Size size;
    const Step* step = nullptr;  // For a selection, the one whose fill it shows, if any.
    std::optional<Selection> selection = {};
    bool blends = false;
    bool rounds = false;           // Whether the blended numbers stand for integers.
    ExactFilter across{}, down{};  // For a resize that blends.

    bool moves() const { return selection || step->moves_pixels(); }
  };

  bool blends(const Step& step, Size size) const;
  Stage selection_stage(Size size, Steps& steps) const;

  template <typename Item>
  static Item fill_of(const Stage& stage, int64_t plane) {
    const double fill = stage.step ? stage.step->fill[plane % kRgb] : 0;
    if constexpr (std::is_floating_point_v<Item>) return fill;
    return static_cast<int64_t>(std::abs(fill) < 0x1p63 ? fill : 0);
  }

  template <typename Item>
  void move(const Item* source, Size size, const Stage& stage, int64_t plane, Item* out,
            Scratch& scratch) const {
    const Grid<Item> grid{reinterpret_cast<const uint8_t*>(source), size};
    const Item fill = fill_of<Item>(stage, plane);
    if (stage.selection) return stage.selection->draw(grid, fill, out);
    if (!stage.blends) return warp_nearest(grid, *stage.step, fill, out);
    if constexpr (std::is_floating_point_v<Item>) {
      if (stage.step->kind == StepKind::kResize) {
        resize_plane(source, size.width, stage.across, stage.down, out, scratch);
      } else if (Interpolation{stage.step->mode} == Interpolation::kBilinear) {
        warp_plane<2>(source, size, *stage.step, fill, out);
      } else {
        warp_plane<4>(source, size, *stage.step, fill, out);
      }
      if (!stage.rounds) return;
      const Item lowest = lowest_, highest = highest_;
      change_each(out, stage.size,
                  [=](Item value) { return std::nearbyint(std::clamp(value, lowest, highest)); });
    }
  }

  template <typename Item>
  void change(Item* canvas, const Stage& stage, int64_t plane) const {
    const Step& step = *stage.step;
    if (step.kind == StepKind::kNormalise) {
      if constexpr (std::is_floating_point_v<Item>) {
        const auto& statistics = statistics_[plane % statistics_.size()];
        const Item divisor = step.values[0], mean = statistics.mean, deviation = statistics.deviation;
        change_each(canvas, stage.size, [=](Item value) { return (value / divisor - mean) / deviation; });
      }
      return;
    }
    auto state = std::bit_cast<uint64_t>(step.values[0]) + plane;
    for (int64_t y = step.rect.top; y < step.rect.top + step.rect.height; ++y) {
      Item* const row = canvas + y * stage.size.width + step.rect.left;
      if (step.kind == StepKind::kNoise) {
        write_noise(row, step.rect.width, state);
      } else {
        std::fill_n(row, step.rect.width, fill_of<Item>(stage, plane));
      }
    }
  }

  template <typename Item, typename Change>
  static void change_each(Item* canvas, Size size, Change changed) {
    run_vectorised([=] {
      for (int64_t i = 0; i < size.width * size.height; ++i) canvas[i] = changed(canvas[i]);
    });
  }

  std::span<const Statistics::OfPlane> statistics_;
  bool may_blend_, computes_;
  double lowest_ = 0, highest_ = 1;  // Of an integer source.
  std::vector<Stage> stages_;        // The first is a selection.
  size_t last_to_move_ = 0;
};

}  // namespace tensoryard::image
