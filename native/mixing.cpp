// Integer mixing: random draws and permutations computed from position, and digests of records. Later
// releases must give the same (docs/reference/format.md), so no constant here may change.
#include <algorithm>
#include <bit>
#include <cstring>
#include <span>
#include <stdexcept>

#include "binding.h"

namespace tensoryard {
namespace {

constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;
constexpr int kRounds = 8;  // Fewer leave permutations of tiny sizes visibly uneven.
constexpr size_t kAtOnce = 32;

// The finaliser of SplitMix64.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Row r of `out` gets, for each place, number r of the SplitMix64 stream that it seeds, scaled to [0, 1).
void fill_uniform(const nb::ndarray<double, nb::ndim<2>, nb::c_contig, nb::device::cpu>& out, uint64_t key,
                  const Vector<const int64_t>& places) {
  if (out.shape(1) != places.size()) throw std::invalid_argument("unequal lengths");
  for (size_t i = 0; i < places.size(); ++i) {
    const uint64_t seed = mix(key + places(i) * kGolden);
    for (size_t row = 0; row < out.shape(0); ++row)
      out(row, i) = static_cast<int64_t>(mix(seed + (row + 1) * kGolden) >> 11) * 0x1p-53;
  }
}

// One value on its way through a permutation of [0, size).
struct Walker {
  int64_t* result;
  uint64_t size, key;
};

// A Feistel network permutes the next power of two. Halves are added, not xored, so that odd permutations
// occur too. Rounds go through several values at once, since each round of one value waits for the last.
void feistel(std::span<const Walker> walkers) {
  uint64_t low[kAtOnce], high[kAtOnce], low_mask[kAtOnce], high_mask[kAtOnce];
  for (size_t i = 0; i < walkers.size(); ++i) {
    const int bits = std::max<int>(2, std::bit_width(walkers[i].size - 1));
    low_mask[i] = (uint64_t{1} << bits / 2) - 1;
    high_mask[i] = (uint64_t{1} << (bits - bits / 2)) - 1;
    low[i] = *walkers[i].result & low_mask[i];
    high[i] = *walkers[i].result >> bits / 2;
  }
  for (int round = 0; round < kRounds; round += 2) {
    for (size_t i = 0; i < walkers.size(); ++i)
      high[i] = (high[i] + mix(walkers[i].key + (low[i] * kRounds + round) * kGolden)) & high_mask[i];
    for (size_t i = 0; i < walkers.size(); ++i)
      low[i] = (low[i] + mix(walkers[i].key + (high[i] * kRounds + round + 1) * kGolden)) & low_mask[i];
  }
  for (size_t i = 0; i < walkers.size(); ++i) *walkers[i].result = high[i] * (low_mask[i] + 1) + low[i];
}

// `sizes` and `streams` hold one entry for all values, or one for each.
void permute(const Vector<int64_t>& values, const Vector<const int64_t>& sizes, uint64_t key,
             const Vector<const int64_t>& streams) {
  const auto entry = [&](const Vector<const int64_t>& vector, size_t i) {
    if (vector.size() != 1 && vector.size() != values.size()) throw std::invalid_argument("unequal lengths");
    return vector.data()[vector.size() == 1 ? 0 : i];
  };
  Walker walkers[kAtOnce];
  size_t walking = 0;
  for (size_t next = 0; next < values.size() || walking > 0;) {
    for (; walking < kAtOnce && next < values.size(); ++next) {
      const int64_t size = entry(sizes, next);
      if (values(next) < 0 || values(next) >= size) throw std::out_of_range("a value lies outside its range");
      walkers[walking++] = {&values(next), static_cast<uint64_t>(size),
                            mix(key + entry(streams, next) * kGolden)};
    }
    feistel({walkers, walking});
    // Values that landed beyond their size walk on until they are inside.
    size_t outside = 0;
    for (size_t i = 0; i < walking; ++i) {
      walkers[outside] = walkers[i];
      outside += static_cast<uint64_t>(*walkers[i].result) >= walkers[i].size;
    }
    walking = outside;
  }
}

uint64_t fold(uint64_t a, uint64_t b) {
  const auto product = static_cast<unsigned __int128>(a) * b;
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

uint64_t hash_row(const uint8_t* row, size_t size) {
  uint64_t sum = size, salt = 0, words[2];
  const auto absorb = [&] {
    salt += kGolden;
    sum += fold(words[0] ^ salt, words[1] ^ std::rotl(salt, 32));
  };
  for (; size >= sizeof words; size -= sizeof words, row += sizeof words) {
    std::memcpy(words, row, sizeof words);
    absorb();
  }
  unsigned __int128 tail = 0;
  while (size > 0) tail = tail << 8 | row[--size];
  std::memcpy(words, &tail, sizeof words);
  absorb();
  return mix(sum);
}

// The sum of hash(row i) * kGolden^i, so the digest of joined rows follows from the digests of the pieces.
// Row i spans offsets[i] to offsets[i + 1] or, with no offsets, the i-th equal share of `data`.
uint64_t digest_rows(const Vector<const uint8_t>& data, size_t count, const Vector<const int64_t>& offsets) {
  const size_t row_bytes = count == 0 ? 0 : data.size() / count;
  const auto start = [&](size_t i) -> size_t { return offsets.size() ? offsets.data()[i] : i * row_bytes; };
  uint64_t digest = 0, weight = 1;
  for (size_t i = 0; i < count; ++i, weight *= kGolden) {
    digest += weight * hash_row(data.data() + start(i), start(i + 1) - start(i));
  }
  return digest;
}

}  // namespace

static void bind_mixing(nb::module_ module) {
  module.attr("GOLDEN") = kGolden;
  module.def("fill_uniform", &fill_uniform, nb::arg().noconvert(), nb::arg(), nb::arg(), WithoutGil());
  module.def("permute", &permute, nb::arg().noconvert(), nb::arg(), nb::arg(), nb::arg(), WithoutGil());
  module.def("digest_rows", &digest_rows, WithoutGil());
}

static const Submodule submodule("mixing", bind_mixing);

}  // namespace tensoryard
