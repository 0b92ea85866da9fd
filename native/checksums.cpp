// The checksums of blocks (docs/reference/format.md), without the GIL.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "binding.h"
#include "streaming.h"

namespace tensoryard {
namespace {

XXH64_canonical_t checksum(const void* block, size_t size) {
  XXH64_canonical_t bytes;
  XXH64_canonicalFromHash(&bytes, XXH3_64bits(block, size));
  return bytes;
}

nb::bytes of_blocks(const Vector<const uint8_t>& data, size_t block_size) {
  if (block_size == 0) throw std::invalid_argument("the block size is zero");
  std::vector<XXH64_canonical_t> checksums;
  {
    const GilReleased released;
    for (size_t at = 0; at < data.size(); at += block_size)
      checksums.push_back(checksum(data.data() + at, std::min(block_size, data.size() - at)));
  }
  return nb::bytes(checksums.data(), checksums.size() * sizeof(XXH64_canonical_t));
}

bool is_intact(const char* data, size_t size, size_t block_size, const char* checksums) {
  for (size_t at = 0; at < size; at += block_size, checksums += sizeof(XXH64_canonical_t)) {
    const XXH64_canonical_t found = checksum(data + at, std::min(block_size, size - at));
    if (std::memcmp(&found, checksums, sizeof found) != 0) return false;
  }
  return true;
}

// Run i is whole blocks at addresses[i], whose checksums lie one after the other at checksums[i].
// Returns the first run that fails, or -1.
int64_t first_damaged(const Vector<const int64_t>& addresses, const Vector<const int64_t>& sizes,
                      const Vector<const int64_t>& block_sizes, const Vector<const int64_t>& checksums) {
  const size_t runs = addresses.size();
  if (sizes.size() != runs || block_sizes.size() != runs || checksums.size() != runs)
    throw std::invalid_argument("unequal lengths");
  for (size_t i = 0; i < runs; ++i) {
    if (sizes(i) < 0 || block_sizes(i) <= 0) throw std::invalid_argument("a size is not positive");
    if (!is_intact(reinterpret_cast<const char*>(addresses(i)), sizes(i), block_sizes(i),
                   reinterpret_cast<const char*>(checksums(i))))
      return i;
  }
  return -1;
}

// Checks the blocks of `data`, and copies spans out of each while it is still in the cache. Span i is
// sizes[i] bytes from starts[i] on, which ascend, and goes to targets[i]. Returns the first block that fails,
// of which nothing is copied, or -1.
int64_t copy_checked(const Vector<const uint8_t>& data, int64_t block_size,
                     const Vector<const uint8_t>& checksums, const Vector<const int64_t>& starts,
                     const Vector<const int64_t>& sizes, const Vector<const int64_t>& targets) {
  const int64_t size = data.size(), spans = starts.size();
  if (block_size <= 0) throw std::invalid_argument("the block size is not positive");
  const size_t blocks = size / block_size + (size % block_size != 0);
  if (sizes.size() != starts.size() || targets.size() != starts.size() ||
      checksums.size() != blocks * sizeof(XXH64_canonical_t))
    throw std::invalid_argument("unequal lengths");
  for (int64_t i = 0; i < spans; ++i)
    if (starts(i) < (i ? starts(i - 1) : 0) || sizes(i) < 0 || sizes(i) > size - starts(i))
      throw std::out_of_range("a span is out of order, or lies outside the data");

  const StreamingCopier copier;
  int64_t first = 0;  // The spans before it are done.
  for (size_t block = 0; block < blocks; ++block) {
    const int64_t at = block * block_size, stop = at + std::min(block_size, size - at);
    const XXH64_canonical_t found = checksum(data.data() + at, stop - at);
    if (std::memcmp(&found, checksums.data() + block * sizeof found, sizeof found) != 0) return block;
    while (first < spans && starts(first) + sizes(first) <= at) ++first;
    for (int64_t i = first; i < spans && starts(i) < stop; ++i) {
      const int64_t from = std::max(starts(i), at), end = std::min(starts(i) + sizes(i), stop);
      if (from < end)
        copier.copy(reinterpret_cast<uint8_t*>(targets(i)) + (from - starts(i)), data.data() + from,
                    end - from);
    }
  }
  return -1;
}

// Whether all blocks of the spans are flagged. Span i lies in part numbers[i], whose blocks have the flags
// from first_blocks[numbers[i]] on. `sizes` holds one entry for all spans, or one for each.
bool all_flagged(const Vector<const bool>& flags, const Vector<const int64_t>& first_blocks,
                 const Vector<const int64_t>& block_sizes, const Vector<const int64_t>& numbers,
                 const Vector<const int64_t>& starts, const Vector<const int64_t>& sizes) {
  const size_t spans = numbers.size();
  if (starts.size() != spans || (sizes.size() != 1 && sizes.size() != spans) ||
      first_blocks.size() <= block_sizes.size())
    throw std::invalid_argument("unequal lengths");
  for (size_t i = 0; i < spans; ++i) {
    const uint64_t part = numbers(i), start = starts(i), size = sizes(sizes.size() == 1 ? 0 : i);
    if (part >= block_sizes.size()) throw std::out_of_range("there is no such part");
    if (size == 0) continue;
    const uint64_t first = first_blocks(part) + start / block_sizes(part);
    const uint64_t last = first_blocks(part) + (start + size - 1) / block_sizes(part);
    if (first > last || last >= flags.size()) throw std::out_of_range("a span lies outside its part");
    if (std::memchr(flags.data() + first, 0, last - first + 1)) return false;
  }
  return true;
}

const Submodule submodule("checksums", [](nb::module_ module) {
  module.def("of_blocks", &of_blocks);
  module.def("first_damaged", &first_damaged, WithoutGil());
  module.def("copy_checked", &copy_checked, WithoutGil());
  module.def("all_flagged", &all_flagged, WithoutGil());
});

}  // namespace
}  // namespace tensoryard
