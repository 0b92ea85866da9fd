// Crops, one resize, flips and padding, folded into one pass from the decoder to the canvas.
#pragma once

#include "canvas.h"
#include "resize.h"

namespace tensoryard::image {

// Cut out a box, resize it, cut out a window, flip that, and paste it on a canvas of one colour.
class Placement {
 public:
  // Takes from the front of `steps` all that fold together, for an image of this size and EXIF orientation.
  Placement(Size stored, int64_t orientation, Steps& steps, Scratch& scratch);

  static bool can_start_with(const Step& step);

  Size size() const { return canvas_; }
  const Rect& region() const { return region_; }  // The stored pixels that draw() reads. May be empty.
  bool scaled() const { return x_.scaled() || y_.scaled(); }
  bool changes_nothing() const {
    return !scaled() && !x_.reversed && !y_.reversed && !transposed_ && region_.size() == stored_ &&
           canvas_ == stored_;
  }

  // If scaled(), the planes of `picture` must have kPlaneSlack.
  void draw(const Picture& picture, const Surface& canvas, Scratch& scratch) const;

 private:
  bool fold(const Step& step);
  void crop(const Rect& rect);
  void turn(int64_t orientation);
  Filters make_filters(Scratch& scratch) const;
  void draw_copied(const Plane& plane, const Surface& out) const;
  void draw_scaled(const Picture& picture, const Surface& out, Scratch& scratch) const;
  Picture in_rgb(const Picture& picture, Scratch& scratch) const;
  void convert(Picture picture, const Surface& out, Scratch& scratch) const;
  void draw_filtered(const Picture& picture, const Filters& full, const Surface& out, Scratch& scratch) const;

  Size stored_, canvas_;
  Axis x_, y_;  // Of the upright image while steps are folded, and of the stored one after turn().
  Rect pasted_;
  Colour fill_{};
  Interpolation interpolation_ = Interpolation::kBilinear;
  bool resized_ = false, padded_ = false, transposed_ = false;
  Filters filters_{};  // If scaled().
  Rect region_{};
};

}  // namespace tensoryard::image
