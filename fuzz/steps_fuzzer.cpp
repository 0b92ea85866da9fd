// A libFuzzer target for programs of steps, on raw pixels, PNGs and masks, and for mix_pair(). Besides what
// the sanitizers catch, it checks that
//  - sound steps on a sound image are not refused, and any others are at worst refused;
//  - the AVX2 and portable kernels give the same bytes, and write all of them;
//  - a job gives the same bytes alone as beside another view.
//
// An input is only choices.
#include <png.h>

#include <cmath>
#include <optional>
#include <stdexcept>

#include "choices.h"
#include "image/kernels.h"
#include "image/mix.h"
#include "image/render.h"

using namespace tensoryard::image;

namespace {

constexpr int64_t kMaxSide = 48;

struct Program {
  std::vector<Step> steps;
  Size size;
  bool sound = true;
};

Size choose_size(Choices& choose) { return {choose.between(1, kMaxSide), choose.between(1, kMaxSide)}; }

Buffer choose_bytes(Choices& choose, size_t size) {
  Buffer bytes(size);
  uint32_t state = choose.between(0, 0xFFFF);
  for (uint8_t& byte : bytes) byte = (state = state * 1664525 + 1013904223) >> 24;
  return bytes;
}

Step sound_step(Choices& choose, StepKind kind, Size size) {
  const auto [width, height] = choose_size(choose);
  Step step{kind, static_cast<int32_t>(choose.between(0, kind == StepKind::kWarp ? 2 : 3)), {}, {}, {}};
  for (double& level : step.fill) level = choose.between(0, 1) * 200;
  if (kind == StepKind::kPad) {
    step.rect = {choose.between(-100, 100), choose.between(-100, 100), width, height};
  } else if (kind == StepKind::kResize || kind == StepKind::kWarp || kind == StepKind::kBlur) {
    step.rect = {0, 0, width, height};
  } else {
    step.rect = choose.inside(size);
  }
  const int64_t least = kind == StepKind::kWarp ? -4000 : 1;
  for (double& value : step.values) value = choose.between(least, 4000) / choose.one_of({2000.0, 64.0});
  if (kind == StepKind::kWarp && choose.between(0, 3) == 0) step.values[1] = step.values[3] = 0;
  if (kind == StepKind::kEdit) step.mode = choose.between(0, static_cast<int>(Edit::kBoxBlur));
  return step;
}

void spoil(Step& step, Choices& choose) {
  const auto integer =
      choose.one_of<int64_t>({0, -1, 1023, 1 << 30, -(1 << 30), (1 << 30) + 1, INT64_MAX, INT64_MIN});
  const auto number = choose.one_of<double>({0, -1, 64, 1e-320, 1e6, -1e6, 1e7, 1e9, -1e300, INFINITY, NAN});
  int64_t* const integers[] = {&step.rect.left, &step.rect.top, &step.rect.width, &step.rect.height};
  const int64_t which = choose.between(0, 14);
  if (which < 4) *integers[which] = integer;
  if (which >= 4 && which < 10) step.values[which - 4] = number;
  if (which >= 10 && which < 13) step.fill[which - 10] = number;
  if (which == 13) step.mode = choose.between(-2, 20);
  if (which == 14) step.kind = static_cast<StepKind>(choose.between(-2, 20));
}

Program choose_program(Choices& choose, Size size, StepKind last_kind, bool after_lookup) {
  Program program{{}, size};
  const auto add = [&](StepKind low, StepKind high) {
    const auto kind = static_cast<StepKind>(choose.between(static_cast<int>(low), static_cast<int>(high)));
    program.steps.push_back(sound_step(choose, kind, program.size));
    const bool flips = kind == StepKind::kMirror || kind == StepKind::kUpsideDown;
    if (program.steps.back().moves_pixels() && !flips) program.size = program.steps.back().rect.size();
    if (choose.between(0, 15) == 15) spoil(program.steps.back(), choose), program.sound = false;
  };
  for (int64_t n = choose.between(0, 6); n > 0; --n) {
    add(choose.between(0, 2) ? StepKind::kSkip : std::min(last_kind, StepKind::kEdit), last_kind);
  }
  for (int64_t n = after_lookup ? choose.between(0, 2) : 0; n > 0; --n)
    add(StepKind::kEraseOutput, StepKind::kNoise);
  return program;
}

Buffer as_png(Size size, png_uint_32 format, Choices& choose) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION, image.width = size.width, image.height = size.height;
  image.format = format, image.flags = PNG_IMAGE_FLAG_FAST,
  image.colormap_entries = choose.one_of({2, 16, 256});
  const Buffer pixels = choose_bytes(choose, PNG_IMAGE_SIZE(image)), palette = choose_bytes(choose, 4 * 256);
  png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(image);
  Buffer file(length);
  check(png_image_write_to_memory(&image, file.data(), &length, 0, pixels.data(), 0, palette.data()),
        "libpng writes");
  return Buffer(file.begin(), file.begin() + length);
}

struct Work {
  Source source;
  Lookup lookup;
  int64_t mask_item_size;  // 0 for an RGB image.

  // The first program's output, or nothing if the work is refused. Every buffer has exactly its size.
  std::optional<Buffer> run(std::span<const Program> programs, bool portable) const {
    const int64_t pixel_bytes = mask_item_size ? mask_item_size : kRgb * lookup.item_size;
    std::vector<Buffer> outs;
    std::vector<Job> jobs;
    for (const Program& program : programs) {
      outs.emplace_back(program.size.width * program.size.height * pixel_bytes, portable);
      jobs.push_back({program.steps, lookup, {reinterpret_cast<int64_t>(outs.back().data()), program.size}});
    }
    Scratch scratch(0);
    force_portable(portable);
    try {
      mask_item_size ? render_mask(source, jobs, mask_item_size, scratch) : render(source, jobs, scratch);
    } catch (const std::invalid_argument&) {
      return std::nullopt;
    }
    return outs[0];
  }
};

int64_t item_size_of(NumberType type) {
  constexpr int64_t kSizes[] = {1, 1, 2, 2, 4, 8};
  return kSizes[static_cast<int>(type)];
}

void fuzz_steps(Choices& choose, bool mask) {
  const Size size = choose_size(choose);
  const NumberType type{choose.between(0, 5)};
  const int64_t item_size = item_size_of(type);
  const bool raw = choose.between(0, 1), floats = !mask && type >= NumberType::kFloat16;
  const auto format = choose.one_of<png_uint_32>(
      {PNG_FORMAT_GRAY, PNG_FORMAT_LINEAR_Y, PNG_FORMAT_RGBA, PNG_FORMAT_RGB_COLORMAP});
  Buffer data = raw ? choose_bytes(choose, size.width * size.height * (mask ? item_size : kRgb))
                    : as_png(size, format, choose);
  const bool whole = choose.between(0, 7) != 7;
  if (!whole) data = damaged(data, choose);

  Work work{{reinterpret_cast<int64_t>(data.data()), std::ssize(data), 0, 0, size.height, size.width,
             mask ? 1 : choose.between(1, 8), raw ? Encoding::kRaw : Encoding::kOther},
            {},
            mask ? item_size : 0};
  const Buffer table = choose_bytes(choose, kRgb * 256 * item_size);
  const float statistics[] = {0.485f, 0.456f, 0.406f, 0.229f, 0.224f, 0.225f};
  if (!mask && type != NumberType::kUint8) {
    const bool computed = type == NumberType::kFloat32 && choose.between(0, 1);
    work.lookup = {table.data(), item_size, type, computed ? statistics : nullptr};
  }
  const auto program = [&] {
    return choose_program(choose, work.source.upright(), mask ? StepKind::kErase : StepKind::kBlur, floats);
  };
  const Program programs[] = {program(), program()};

  const auto alone = work.run({programs, 1}, false), together = work.run(programs, true);
  check(alone || !whole || !programs[0].sound, "sound steps are not refused");
  check(alone == together || !whole || (!together && !programs[1].sound), "kernels and views agree");
}

void fuzz_mixing(Choices& choose) {
  const NumberType type{choose.between(0, 5)};
  const BatchLayout layout{choose.between(1, 3), choose_size(choose),
                           choose.between(1, 3) * item_size_of(type), type};
  Buffer first = choose_bytes(choose, layout.image_bytes()),
         second = choose_bytes(choose, layout.image_bytes());
  Step step = sound_step(choose, StepKind::kErase, layout.size);
  spoil(step, choose);
  force_portable(choose.between(0, 1));
  try {
    mix_pair(first.data(), second.data(), layout, choose.between(0, 1) ? step.values[0] : 1, step.rect);
  } catch (const std::invalid_argument&) {
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  Choices choose({data, size});
  const int64_t which = choose.between(0, 7);
  which == 7 ? fuzz_mixing(choose) : fuzz_steps(choose, which >= 5);
  return 0;
}
