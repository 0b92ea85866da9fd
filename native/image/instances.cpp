#include "instances.h"

#include <cstring>

#include "checks.h"
#include "plane_program.h"

namespace tensoryard::image {
namespace {

constexpr uint32_t kVersion = 1;
constexpr char kDamaged[] = "the instance masks are damaged";

struct Header {
  uint32_t version, objects, height, width;
};

void write_number(uint64_t number, std::vector<uint8_t>& out) {
  for (; number >= 0x80; number >>= 7) out.push_back(number | 0x80);
  out.push_back(number);
}

std::vector<int64_t> runs_of(const uint8_t* mask, int64_t pixels) {
  std::vector<int64_t> runs;
  const uint8_t* const end = mask + pixels;
  while (const auto* const first = static_cast<const uint8_t*>(std::memchr(mask, 1, end - mask))) {
    const auto* const after = static_cast<const uint8_t*>(std::memchr(first, 0, end - first));
    runs.push_back(first - mask);
    mask = after ? after : end;
    runs.push_back(mask - first);
  }
  return runs;
}

class Reader {
 public:
  explicit Reader(const Source& source) : rest_(bytes_at(source.data, source.data_size)) {
    require(rest_.size() >= sizeof header_, kDamaged);
    std::memcpy(&header_, rest_.data(), sizeof header_);
    rest_ = rest_.subspan(sizeof header_);
    require(header_.version == kVersion, "the instance masks are of a later version");
    require(Size{header_.width, header_.height} == source.stored(), kDamaged);
  }

  int64_t objects() const { return header_.objects; }

  // Reads the next object, and calls visit(start, length) for each run of 1s.
  template <typename Visit>
  void read_object(Visit visit) {
    const int64_t pixels = int64_t{header_.width} * header_.height;
    int64_t position = 0, runs[2] = {};
    for (int64_t i = 0, count = number(); i < count; ++i) {
      const int64_t zigzag = number(), run = runs[i % 2] += zigzag >> 1 ^ -(zigzag & 1);
      require(run >= 0 && run <= pixels - position, kDamaged);
      if (i % 2 == 1) visit(position, run);
      position += run;
    }
  }

 private:
  int64_t number() {
    int64_t value = 0;
    for (int shift = 0; shift < 35 && !rest_.empty(); shift += 7) {
      const int64_t byte = rest_.front();
      rest_ = rest_.subspan(1);
      value |= (byte & 0x7F) << shift;
      if (byte < 0x80) return value;
    }
    throw std::invalid_argument(kDamaged);
  }

  Bytes rest_;
  Header header_;
};

// Bit k of `bits` goes to plane k. Only the rows in which an object appears are written.
void unpack(const uint8_t* bits, Size size, int objects, uint8_t* out) {
  run_vectorised([=] {
    const auto [width, height] = size;
    for (int64_t y = 0; y < height; ++y) {
      const uint8_t* const row = bits + y * width;
      uint8_t present = 0;
      for (int64_t x = 0; x < width; ++x) present |= row[x];
      for (int k = 0; k < objects; ++k) {
        const uint8_t bit = 1 << k;
        if (!(present & bit)) continue;
        uint8_t* __restrict const mask = out + (k * height + y) * width;
        for (int64_t x = 0; x < width; ++x) mask[x] = (row[x] & bit) != 0;
      }
    }
  });
}

}  // namespace

std::vector<uint8_t> encode_instances(const uint8_t* masks, int64_t objects, Size size) {
  const Header header{kVersion, uint32_t(objects), uint32_t(size.height), uint32_t(size.width)};
  std::vector<uint8_t> out(sizeof header);
  std::memcpy(out.data(), &header, sizeof header);
  for (int64_t object = 0, pixels = size.width * size.height; object < objects; ++object) {
    const std::vector<int64_t> runs = runs_of(masks + object * pixels, pixels);
    write_number(runs.size(), out);
    for (size_t i = 0; i < runs.size(); ++i) {
      const int64_t difference = runs[i] - (i < 2 ? 0 : runs[i - 2]);
      write_number(difference << 1 ^ difference >> 63, out);
    }
  }
  return out;
}

// Eight objects at a time are painted as the bits of one plane, and so go through the steps together.
void render_instances(const Source& source, const Job& job, Scratch& scratch) {
  count_run(Kernel::kInstances);
  const Scratch::Loan loan(scratch);
  Reader reader(source);
  const Bytes kept = bytes_at(source.index, source.index_size);
  require(kept.empty() || std::ssize(kept) == reader.objects(), "each instance must be kept or left out");
  require(reader.objects() - std::ranges::count(kept, 0) == source.planes, kDamaged);
  if (source.planes == 0) return;

  std::vector<Step> steps(job.steps.begin(), job.steps.end());
  for (Step& step : steps) step.fill[0] = step.fill[0] != 0 ? 0xFF : 0;
  const PlaneProgram program(source, {steps, job.target}, scratch);
  const int64_t pixels = source.width * source.height, moved_pixels = job.target.bytes / source.planes;
  uint8_t* const painted = scratch.take<uint8_t>(pixels);
  uint8_t* const moved = scratch.take<uint8_t>(moved_pixels);
  for (int64_t done = 0, object = 0; done < source.planes; done += 8) {
    const int count = std::min<int64_t>(source.planes - done, 8);
    std::fill_n(painted, pixels, 0);
    for (int k = 0; k < count; ++k, ++object) {
      for (; !kept.empty() && !kept[object]; ++object) reader.read_object([](int64_t, int64_t) {});
      reader.read_object([=](int64_t start, int64_t length) {
        for (int64_t i = start; i < start + length; ++i) painted[i] |= 1 << k;
      });
    }
    program.run(Grid<uint8_t>{painted, source.stored()}, 0, moved, scratch);
    unpack(moved, job.target.size, count,
           reinterpret_cast<uint8_t*>(job.target.address) + done * moved_pixels);
  }
}

}  // namespace tensoryard::image
