// A libFuzzer target for programs of steps on every kind of content, alone or in mosaics, and for mixing and
// patches. Besides what the sanitizers catch, it checks that
//  - sound steps on a sound image are not refused, and any others are at worst refused;
//  - every instruction set gives the same bytes, and writes all of them;
//  - a job gives the same bytes alone as beside another view;
//  - instance masks come back as they were stored.
//
// An input is only choices.
#include <png.h>

#include <cmath>
#include <deque>
#include <optional>
#include <stdexcept>

#include "choices.h"
#include "image/instances.h"
#include "image/mix.h"
#include "image/numbers.h"
#include "image/patches.h"
#include "image/render.h"
#include "kernels/table.h"

using namespace tensoryard;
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
  if (kind == StepKind::kWarp && choose.between(0, 3) != 0) step.values[6] = step.values[7] = 0;
  if (kind == StepKind::kEdit) step.mode = choose.between(0, static_cast<int>(Edit::kHsv));
  if (step.is(Edit::kPermute)) step.values[0] = choose.between(0, 5);
  if (kind == StepKind::kPadOutput) step.rect = {0, 0, size.width + width - 1, size.height + height - 1};
  return step;
}

void spoil(Step& step, Choices& choose) {
  const auto integer =
      choose.one_of<int64_t>({0, -1, 1023, 1 << 30, -(1 << 30), (1 << 30) + 1, INT64_MAX, INT64_MIN});
  const auto number = choose.one_of<double>({0, -1, 64, 1e-320, 1e6, -1e6, 1e7, 1e9, -1e300, INFINITY, NAN});
  int64_t* const integers[] = {&step.rect.left, &step.rect.top, &step.rect.width, &step.rect.height};
  const int64_t which = choose.between(0, 16);
  if (which < 4) *integers[which] = integer;
  if (which >= 4 && which < 12) step.values[which - 4] = number;
  if (which >= 12 && which < 15) step.fill[which - 12] = number;
  if (which == 15) step.mode = choose.between(-2, 20);
  if (which == 16) step.kind = static_cast<StepKind>(choose.between(-2, 20));
}

void add(Program& program, StepKind kind, Choices& choose) {
  Step& step = program.steps.emplace_back(sound_step(choose, kind, program.size));
  const bool flips = kind == StepKind::kMirror || kind == StepKind::kUpsideDown;
  if ((step.moves_pixels() && !flips) || kind == StepKind::kPadOutput) program.size = step.rect.size();
  if (choose.between(0, 23) == 23) spoil(step, choose), program.sound = false;
}

// With `floats`, the result is looked up or normalised.
Program choose_program(Choices& choose, Size size, Content content, bool floats) {
  Program program{{}, size};
  const int last = static_cast<int>(content == Content::kRgb ? StepKind::kBlur : StepKind::kErase);
  for (int64_t n = choose.between(0, 6); n > 0; --n) {
    const int first = choose.between(0, 2) ? 0 : std::min(last, static_cast<int>(StepKind::kEdit));
    add(program, static_cast<StepKind>(choose.between(first, last)), choose);
    if (floats && content == Content::kSamples && choose.between(0, 3) == 0)
      add(program, StepKind::kNormalise, choose);
  }
  for (int64_t n = floats ? choose.between(0, 2) : 0; n > 0; --n)
    add(program, choose.one_of({StepKind::kEraseOutput, StepKind::kNoise}), choose);
  if (floats && content == Content::kRgb && choose.between(0, 1)) add(program, StepKind::kPadOutput, choose);
  return program;
}

Buffer as_png(Size size, png_uint_32 format, Choices& choose) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION, image.width = size.width, image.height = size.height;
  image.format = format, image.flags = choose.between(0, 1) * PNG_IMAGE_FLAG_FAST,
  image.colormap_entries = choose.one_of({2, 16, 256});
  const Buffer pixels = choose_bytes(choose, PNG_IMAGE_SIZE(image)), palette = choose_bytes(choose, 4 * 256);
  png_alloc_size_t length = PNG_IMAGE_PNG_SIZE_MAX(image);
  Buffer file(length);
  check(png_image_write_to_memory(&image, file.data(), &length, 0, pixels.data(), 0, palette.data()),
        "libpng writes");
  return Buffer(file.begin(), file.begin() + length);
}

// What all the images of one run have in common.
struct Kind {
  Content content;
  NumberType type = NumberType::kUint8;
  int64_t planes = 1;
  std::optional<png_uint_32> png_format = {};
};

Kind choose_kind(Choices& choose) {
  const auto content = choose.one_of(
      {Content::kRgb, Content::kRgb, Content::kSamples, Content::kClasses, Content::kInstances});
  if (content == Content::kInstances) return {content, NumberType::kBool};
  const NumberType type{choose.between(content == Content::kClasses ? 6 : 1, 13)};
  if (choose.between(0, 1)) return {content, type, content == Content::kSamples ? choose.between(0, 4) : 1};
  const auto format = choose.one_of<png_uint_32>({PNG_FORMAT_GRAY, PNG_FORMAT_LINEAR_Y, PNG_FORMAT_LINEAR_RGB,
                                                  PNG_FORMAT_RGBA, PNG_FORMAT_RGB_COLORMAP});
  if (content == Content::kClasses && format == PNG_FORMAT_LINEAR_RGB) return {content, type};
  if (content != Content::kSamples) return {content, type, 1, format};
  return {content, format & PNG_FORMAT_FLAG_LINEAR ? NumberType::kUint16 : NumberType::kUint8,
          PNG_IMAGE_SAMPLE_CHANNELS(format), format};
}

struct Image {
  Image(const Kind& kind, Choices& choose) {
    const Size size = choose_size(choose);
    const int64_t pixels = size.width * size.height;
    const bool instances = kind.content == Content::kInstances;
    source = {0,
              0,
              0,
              0,
              size.height,
              size.width,
              instances ? 1 : choose.between(1, 8),
              kind.png_format || instances ? Encoding::kOther : Encoding::kRaw,
              kind.content,
              kind.planes,
              kind.type};
    source.blends_alpha = choose.between(0, 1), source.background = choose.between(-1, 256);
    if (instances) {
      store_instances(choose);
    } else if (kind.png_format) {
      data = as_png(size, *kind.png_format, choose);
    } else {
      data = choose_bytes(
          choose, pixels * (kind.content == Content::kRgb ? kRgb : kind.planes * item_size_of(kind.type)));
    }
    // Which NaN a sum of two gives is the compiler's choice, so floats are kept small.
    if (kind.content == Content::kSamples && is_float(kind.type)) {
      for (uint8_t& byte : data) byte &= 0xBF;
    }
    whole = data.empty() || choose.between(0, 15) != 15;
    if (!whole) data = damaged(data, choose);
    source.data = reinterpret_cast<int64_t>(data.data()), source.data_size = data.size();
    source.index = reinterpret_cast<int64_t>(kept.data()), source.index_size = kept.size();
  }

  void store_instances(Choices& choose) {
    const int64_t objects = choose.between(0, 19), pixels = source.width * source.height;
    const int share = choose.one_of({0, 2, 128, 254, 256});
    Buffer masks = choose_bytes(choose, objects * pixels);
    for (uint8_t& pixel : masks) pixel = pixel < share;
    data = encode_instances(masks.data(), objects, source.stored());
    if (choose.between(0, 1)) kept = choose_bytes(choose, objects);
    for (uint8_t& flag : kept) flag %= 2;
    for (int64_t object = 0; object < objects; ++object) {
      const auto mask = masks.begin() + object * pixels;
      if (kept.empty() || kept[object]) kept_masks.insert(kept_masks.end(), mask, mask + pixels);
    }
    source.planes = kept_masks.size() / pixels;
  }

  Source source;
  Buffer data, kept, kept_masks;
  bool whole;
};

struct Work {
  Source source;
  std::vector<Tile> tiles = {};  // If there are any, `source` is only what they make together.
  Lookup lookup = {};
  Statistics statistics = {};

  // The first program's output, or nothing if the work is refused. Every buffer has exactly its size.
  std::optional<Buffer> run(std::span<const Program> programs, const std::string& set) const {
    std::deque<Buffer> outs;
    std::vector<Job> jobs;
    for (const Program& program : programs) {
      Job& job = jobs.emplace_back(Job{program.steps, {}, lookup, statistics});
      const int64_t pixel_bytes = source.content == Content::kRgb
                                      ? kRgb * lookup.item_size
                                      : source.planes * item_size_of(job.type_of_planes(source));
      Buffer& out = outs.emplace_back(program.size.width * program.size.height * pixel_bytes,
                                      set == "portable" && source.content != Content::kInstances);
      job.target = {reinterpret_cast<int64_t>(out.data()), std::ssize(out), program.size};
    }
    Scratch scratch(0);
    use_instruction_set(set);
    try {
      tiles.empty() ? render(source, jobs, scratch) : render_mosaic(tiles, jobs[0], scratch);
    } catch (const std::invalid_argument&) {
      return std::nullopt;
    }
    return outs[0];
  }
};

std::string choose_set(Choices& choose) {
  const std::vector<std::string> sets = instruction_sets();
  return sets[sets.size() - 1 - choose.between(0, sets.size() - 1)];
}

void fuzz_steps(Choices& choose) {
  const std::string set = choose_set(choose);
  const Kind kind = choose_kind(choose);
  std::deque<Image> images;
  Work work{images.emplace_back(kind, choose).source};
  bool whole = images[0].whole, sound = true;
  Size size = work.source.upright();
  if (kind.content == Content::kInstances && whole) {
    const Program nothing{{}, size};
    check(work.run({&nothing, 1}, set) == images[0].kept_masks, "instances come back");
  }

  std::deque<Program> tile_programs;
  if (choose.between(0, 3) == 0) {
    size = choose_size(choose);
    for (int64_t n = choose.between(0, 3); n > 0; --n) images.emplace_back(kind, choose);
    for (const Image& image : images) {
      Program& program =
          tile_programs.emplace_back(choose_program(choose, image.source.upright(), kind.content, false));
      program.steps.push_back({StepKind::kPad,
                               0,
                               {choose.between(-40, 20), choose.between(-40, 20), size.width, size.height},
                               {},
                               {1, 1, 1}});
      if (choose.between(0, 31) == 31) spoil(program.steps.back(), choose), program.sound = false;
      work.tiles.push_back({image.source, program.steps});
      whole &= image.whole, sound &= program.sound;
      if (kind.content == Content::kInstances && &image != &images[0])
        work.source.planes += image.source.planes;
    }
  }

  const NumberType type{choose.between(0, 5)};
  const int64_t item_size = type == NumberType::kOther ? 1 : item_size_of(type);
  const bool floats = is_float(type) && kind.content <= Content::kSamples;
  const Buffer table = choose_bytes(choose, kRgb * 256 * item_size);
  const float statistics[] = {0.485f, 0.456f, 0.406f, 0.229f, 0.224f, 0.225f};
  const Statistics::OfPlane of_planes[] = {{0.5, 0.25}, {-3, 2}};
  if (kind.content == Content::kRgb && type != NumberType::kUint8) {
    const bool computed = type == NumberType::kFloat32 && choose.between(0, 1);
    work.lookup = {table.data(), item_size, type, computed ? statistics : nullptr, choose.between(0, 1) == 1};
  } else if (floats) {
    work.statistics = {of_planes, type};
  }
  const Program programs[] = {choose_program(choose, size, kind.content, floats),
                              choose_program(choose, size, kind.content, floats)};

  const auto alone = work.run({programs, 1}, set), together = work.run(programs, "portable");
  sound &= programs[0].sound;
  check(alone || !whole || !sound, "sound steps are not refused");
  const bool exact = whole && (sound || kind.content != Content::kSamples);
  check(alone == together || !exact || (!together && !programs[1].sound), "kernels and views agree");
}

void fuzz_mixing(Choices& choose) {
  const NumberType type{choose.between(0, 5)};
  const int64_t item_size = type == NumberType::kOther ? 1 : item_size_of(type);
  const BatchLayout layout{choose.between(1, 3), choose_size(choose), choose.between(1, 3) * item_size, type};
  Buffer first = choose_bytes(choose, layout.image_bytes()),
         second = choose_bytes(choose, layout.image_bytes());
  Step step = sound_step(choose, StepKind::kErase, layout.size);
  spoil(step, choose);
  use_instruction_set(choose_set(choose));
  try {
    mix_pair(first.data(), second.data(), layout, choose.between(0, 1) ? step.values[0] : 1, step.rect);
  } catch (const std::invalid_argument&) {
  }
}

void fuzz_patches(Choices& choose) {
  use_instruction_set(choose_set(choose));
  const PatchLayout layout{choose.between(-1, 4), choose.between(0, 2), choose.between(0, 2),
                           choose.between(0, 1) == 1};
  const Size size{choose.between(0, 12), choose.between(0, 12)};
  const Buffer pixels = choose_bytes(choose, size.width * size.height * kRgb);
  std::vector<float> table(kRgb * 256), out(choose.between(0, 1000));
  try {
    write_patches(pixels.data(), size, layout, table.data(), out,
                  choose.one_of<int64_t>({0, 1, -1, INT64_MAX}));
  } catch (const std::invalid_argument&) {
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  Choices choose({data, size});
  const int64_t which = choose.between(0, 15);
  which == 15 ? fuzz_mixing(choose) : which == 14 ? fuzz_patches(choose) : fuzz_steps(choose);
  return 0;
}
