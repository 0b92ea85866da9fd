// The checksums of blocks (docs/format.md), without the GIL.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "binding.h"

namespace tensoryard {
namespace {

bool is_intact(const char* data, size_t size, size_t block_size, const char* checksums) {
  for (size_t at = 0; at < size; at += block_size, checksums += sizeof(XXH64_canonical_t)) {
    XXH64_canonical_t found;
    XXH64_canonicalFromHash(&found, XXH3_64bits(data + at, std::min(block_size, size - at)));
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

const Submodule submodule("checksums", [](nb::module_ module) {
  module.def("first_damaged", &first_damaged, WithoutGil());
});

}  // namespace
}  // namespace tensoryard
