#include "../binding.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <stdexcept>

#include "kernels.h"
#include "render.h"

namespace tensoryard {
namespace {

using LookupArray = nb::ndarray<const uint8_t, nb::shape<3, 256, -1>, nb::c_contig, nb::device::cpu>;
using Failures = std::vector<std::pair<size_t, std::string>>;

// Holds a 12-megapixel photo. Pages that no image has needed are never touched, and cost nothing.
constexpr size_t kScratchPerThread = 48 << 20;

template <typename Record>
std::span<const Record> records(const Vector<const uint8_t>& bytes) {
  if (bytes.size() == 0) return {};
  if (bytes.size() % sizeof(Record) != 0 ||
      reinterpret_cast<uintptr_t>(bytes.data()) % alignof(Record) != 0) {
    throw std::invalid_argument("jobs and edits must be aligned arrays of JOB and EDIT");
  }
  return {reinterpret_cast<const Record*>(bytes.data()), bytes.size() / sizeof(Record)};
}

Failures render(const Vector<const uint8_t>& job_bytes, const Vector<const uint8_t>& edit_bytes,
                const std::optional<LookupArray>& table) {
  const auto jobs = records<image::Job>(job_bytes);
  const auto edits = records<image::Edit>(edit_bytes);
  const size_t edits_per_job = jobs.empty() ? 0 : edits.size() / jobs.size();
  if (edits_per_job * jobs.size() != edits.size())
    throw std::invalid_argument("edits must have one row per job");
  image::Lookup lookup;
  if (table) {
    const size_t item_size = table->shape(2);
    if (!std::has_single_bit(item_size) || item_size > 8) {
      throw std::invalid_argument("lookup items must have 1, 2, 4 or 8 bytes");
    }
    lookup = {table->data(), static_cast<int64_t>(item_size)};
  }

  thread_local image::Scratch scratch(kScratchPerThread);
  Failures failures;
  for (size_t i = 0; i < jobs.size(); ++i) {
    try {
      image::render(jobs[i], edits.subspan(i * edits_per_job, edits_per_job), lookup, scratch);
    } catch (const std::invalid_argument& error) {
      failures.emplace_back(i, error.what());
    } catch (const std::bad_alloc&) {
      failures.emplace_back(i, "there is not enough memory for the image");
    }
    scratch.clear();
  }
  return failures;
}

std::optional<nb::bytes> scan_jpeg(const Vector<const uint8_t>& file) {
  const auto index = [&] {
    nb::gil_scoped_release released;
    return image::scan_jpeg({file.data(), file.size()});
  }();
  if (!index) return std::nullopt;
  return nb::bytes(index->data(), index->size());
}

}  // namespace

void bind_images(nb::module_ module) {
  module.def("render", &render, nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
  module.def("scan_jpeg", &scan_jpeg);
  module.def("kernel_counts", &image::kernel_counts);
  module.def("force_portable", &image::force_portable);
}

}  // namespace tensoryard
