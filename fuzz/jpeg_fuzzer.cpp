// A libFuzzer target for scan_jpeg() and render(). Besides what the sanitizers catch, it checks that
//  - a file that scan_jpeg() accepts can be rendered, with its index and without;
//  - both ways give the same pixels, and every CPU the same index;
//  - all instruction sets give the same bytes;
//  - a damaged index, or a file that was damaged after indexing, is at worst refused.
//
// An input is a JPEG followed by the bytes that choose what to do with it, the first choice last.
#include <algorithm>
#include <stdexcept>
#include <vector>

#include "choices.h"
#include "image/jpeg/markers.h"
#include "image/render.h"
#include "kernels/table.h"
#include "oracle.h"

using namespace tensoryard::image;

namespace {

constexpr int64_t kMaxPixels = 1 << 17;  // Larger images are only slower.
constexpr int64_t kMaxResized = 80;
constexpr const char* kPortable = "portable";

// A source, whose addresses are still to be set, and what to do with it.
struct Work {
  Source source;
  std::vector<Step> steps;
  Size size;
};

Work choose_job(Choices& choose, Size stored, bool scaled) {
  const Source source{0, 0, 0, 0, stored.height, stored.width, choose.between(1, 8), Encoding::kJpeg};
  const Rect box = choose.inside(source.upright());
  Rect resized{0, 0, box.width, box.height};
  if (scaled) resized = {0, 0, choose.between(1, kMaxResized), choose.between(1, kMaxResized)};
  const Rect window = choose.between(0, 1) ? choose.inside(resized.size()) : resized;
  const StepKind flip = choose.between(0, 1) ? StepKind::kMirror : StepKind::kSkip;
  const int64_t margin = choose.between(0, 1);
  const Rect canvas{-margin, 0, margin + window.width, window.height};
  const auto step = [](StepKind kind, Rect rect, int mode = 0) { return Step{kind, mode, rect, {}, {}}; };
  const int interpolation = scaled ? choose.between(0, 3) : 1;
  return {source,
          {step(StepKind::kCrop, box), step(StepKind::kResize, resized, interpolation),
           step(StepKind::kCrop, window), step(flip, {}), step(StepKind::kPad, canvas)},
          canvas.size()};
}

// Nothing if the job is refused. Every buffer is an allocation of exactly its size.
std::optional<Buffer> run(const Work& work, const Buffer& data, const Buffer& index, const std::string& set) {
  Buffer out(work.size.width * work.size.height * kRgb);
  Source source = work.source;
  source.data = reinterpret_cast<int64_t>(data.data()), source.data_size = data.size();
  source.index = reinterpret_cast<int64_t>(index.data()), source.index_size = index.size();
  const Job job{work.steps, {reinterpret_cast<int64_t>(out.data()), std::ssize(out), work.size}};
  Scratch scratch(0);
  tensoryard::use_instruction_set(set);
  try {
    render(source, {&job, 1}, scratch);
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
  return out;
}

// A well-formed header and any points at all, so that files which get no index reach the decoder too.
Buffer invented_index(const jpeg::Frame& frame, Choices& choose) {
  const int64_t stride = choose.between(1, std::min<int64_t>(frame.mcus_per_row(), 255));
  const int64_t points = divide_up(frame.mcu_count(), stride);
  Buffer index = {1, 0, static_cast<uint8_t>(stride), 0};
  for (int64_t i = 0; i <= points; ++i) {
    const uint64_t entry = frame.scan.size() * 8 * i / points | choose.between(0, 0xFFFF) << 40;
    for (int shift = 0; shift < 64; shift += 8) index.push_back(entry >> shift);
  }
  return index;
}

std::optional<Buffer> scanned(const Buffer& file, const std::string& set) {
  Scratch scratch(0);
  tensoryard::use_instruction_set(set);
  try {
    return scan_jpeg(file, scratch);
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

void check_accepted(const Buffer& file, const Buffer& index, Size size, Choices& choose,
                    const std::string& set) {
  const Work crop = choose_job(choose, size, false), resize = choose_job(choose, size, true);
  const auto pixels = run(crop, file, {}, kPortable);
  check(pixels.has_value(), "libjpeg decodes what was accepted");
  check(run(crop, file, {}, set) == pixels || may_overflow(file), "an index that is made in passing agrees");
  if (index.empty()) {
    // A file without a frame goes to libjpeg on every CPU.
    check(run(resize, file, {}, set) == run(resize, file, {}, kPortable) || jpeg::read_frame(file),
          "the portable kernels agree");
    return;
  }
  check(index.size() * 25 <= file.size(), "the index adds at most 4%");
  const auto indexed = run(crop, file, index, set);
  check(indexed && run(resize, file, index, set), "the index decodes what was accepted");
  check(indexed == pixels || may_overflow(file), "the two decoders agree");
  const std::string best = tensoryard::instruction_sets().back();
  check(set == best || indexed == run(crop, file, index, best),
        "lanes agree even where coefficients overflow");
  run(resize, file, damaged(index, choose), set);
  run(crop, damaged(file, choose), index, set);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const Buffer file(data, data + size);
  Choices choose(file);
  const std::vector<std::string> sets = tensoryard::instruction_sets();
  const std::string& set =
      sets[choose.between(sets.size() > 1, sets.size() - 1)];  // To compare with the first.
  const auto too_large = [](Size size) { return size.width * size.height > kMaxPixels; };

  const auto frame = jpeg::read_frame(file);
  if (frame && too_large(frame->size)) return 0;
  if (frame) run(choose_job(choose, frame->size, true), file, invented_index(*frame, choose), set);

  const Size stored = size_of(file);
  if (too_large(stored)) return 0;
  const std::optional<Buffer> index = scanned(file, set);
  check(index == scanned(file, kPortable), "the scouts find the same index");
  check(size_of_file(file) == stored || !index || !frame, "the header is read as libjpeg reads it");
  if (index) {
    check_accepted(file, *index, stored, choose, set);
  } else if (stored.width > 0) {
    run(choose_job(choose, stored, true), file, {}, set);
  }
  return 0;
}
