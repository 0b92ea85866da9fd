#include "planes.h"

#include <limits>

#include "checks.h"
#include "numbers.h"
#include "plane_program.h"
#include "png_file.h"
#include "render.h"

namespace tensoryard::image {
namespace {

// A decoded image. Distances are in bytes.
struct Samples {
  const uint8_t* data;
  NumberType type;
  Size size;
  int64_t step, stride, plane_step;

  template <typename Stored>
  Grid<Stored> plane(int64_t number) const {
    return {data + number * plane_step, size, step, stride};
  }
};

Samples decode_jpeg(Source source, int64_t rows, Scratch& scratch) {
  source.content = Content::kRgb, source.orientation = 1;
  const Surface rgb = new_surface({source.width, rows}, scratch);
  const Step crop{StepKind::kCrop, 0, {0, 0, source.width, rows}, {}, {}};
  const Job job{{&crop, 1}, {reinterpret_cast<int64_t>(rgb.data), rgb.stride * rows, rgb.size()}};
  render(source, {&job, 1}, scratch);
  return {rgb.data, NumberType::kUint8, source.stored(), kRgb, rgb.stride, 1};
}

// At least the first `rows` rows.
Samples decode(const Source& source, int64_t rows, Scratch& scratch) {
  const Bytes data = bytes_at(source.data, source.data_size);
  const Size size = source.stored();
  if (source.encoding == Encoding::kRaw) {
    const int64_t item = item_size_of(source.type);
    return {data.data(), source.type, size, item, size.width * item, size.height * size.width * item};
  }
  if (source.encoding == Encoding::kJpeg) {
    require(source.type == NumberType::kUint8 && source.planes <= kRgb,
            "a JPEG has up to three bytes a pixel");
    return decode_jpeg(source, rows, scratch);
  }
  require(source.content == Content::kSamples || source.planes == 1, "a mask's PNG has one plane");
  const Numbers numbers = source.content == Content::kClasses
                              ? decode_png_classes(data, size, rows, scratch)
                              : decode_png_samples(data, size, rows, source.planes, source.type, scratch);
  const int64_t item = item_size_of(numbers.type), step = source.planes * item;
  return {numbers.data, numbers.type, size, step, size.width * step, item};
}

// Orientation is only the order of reading.
Samples upright(Samples samples, int64_t exif) {
  if (exif == 2 || exif == 3 || exif == 7 || exif == 8) {
    samples.data += (samples.size.width - 1) * samples.step;
    samples.step = -samples.step;
  }
  if (exif == 3 || exif == 4 || exif == 6 || exif == 7) {
    samples.data += (samples.size.height - 1) * samples.stride;
    samples.stride = -samples.stride;
  }
  if (exif >= 5) {
    std::swap(samples.step, samples.stride);
    std::swap(samples.size.width, samples.size.height);
  }
  return samples;
}

// Integers that are only moved need no more than items of their size.
void move_planes(const Samples& samples, int64_t planes, const PlaneProgram& program, NumberType type,
                 const Target& target, Scratch& scratch) {
  with_item_type(item_size_of(type), [&]<typename Item>() {
    with_item_type(item_size_of(samples.type), [&]<typename Unsigned>() {
      using Stored = std::conditional_t<sizeof(Unsigned) == 4, int32_t, Unsigned>;  // As a mask's PNG has it.
      Item* out = reinterpret_cast<Item*>(target.address);
      for (int64_t p = 0; p < planes; ++p, out += target.size.width * target.size.height)
        program.run(samples.plane<Stored>(p), p, out, scratch);
    });
  });
}

template <typename Number, typename Real>
Number converted(Real value) {
  if constexpr (std::is_integral_v<Number>) {
    constexpr Number kLowest = std::numeric_limits<Number>::lowest(),
                     kHighest = std::numeric_limits<Number>::max();
    return value >= Real(kHighest) ? kHighest : value > Real(kLowest) ? static_cast<Number>(value) : kLowest;
  } else {
    return static_cast<Number>(value);
  }
}

template <typename Real>
void compute_planes(const Samples& samples, int64_t planes, const PlaneProgram& program, NumberType type,
                    const Target& target, Scratch& scratch) {
  const Scratch::Loan loan(scratch);
  const int64_t count = target.size.width * target.size.height;
  const bool direct = is_float(type) && item_size_of(type) == sizeof(Real);
  Real* const spare = direct ? nullptr : scratch.take<Real>(count);
  for (int64_t p = 0; p < planes; ++p) {
    Real* const canvas = direct ? reinterpret_cast<Real*>(target.address) + p * count : spare;
    with_number_type(samples.type,
                     [&]<typename Stored>() { program.run(samples.plane<Stored>(p), p, canvas, scratch); });
    if (direct) continue;
    with_number_type(type, [&]<typename Number>() {
      Number* const out = reinterpret_cast<Number*>(target.address) + p * count;
      run_vectorised([=] { std::transform(canvas, canvas + count, out, converted<Number, Real>); });
    });
  }
}

bool fits_float(NumberType type) { return type == NumberType::kFloat32 || item_size_of(type) <= 2; }

}  // namespace

void render_planes(const Source& source, std::span<const Job> jobs, Scratch& scratch) {
  count_run(source.content == Content::kClasses ? Kernel::kMask : Kernel::kSamples);
  if (source.planes == 0) return;
  std::vector<PlaneProgram> programs;
  int64_t rows = source.orientation <= 2 ? 0 : source.height;
  for (const Job& job : jobs)
    rows = std::max(rows, programs.emplace_back(source, job, scratch).rows_needed());
  const Samples samples =
      upright(decode(source, std::clamp<int64_t>(rows, 1, source.height), scratch), source.orientation);
  for (size_t i = 0; i < jobs.size(); ++i) {
    const NumberType type = jobs[i].type_of_planes(source);
    const auto draw = !programs[i].computes()                       ? move_planes
                      : fits_float(type) && fits_float(source.type) ? compute_planes<float>
                                                                    : compute_planes<double>;
    draw(samples, source.planes, programs[i], type, jobs[i].target, scratch);
  }
}

}  // namespace tensoryard::image
