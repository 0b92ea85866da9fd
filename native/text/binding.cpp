// The loops of packed sequences and of padding. src/tensoryard/_native/text.pyi describes each.
#include "binding.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <type_traits>

#include "kernels/vectorised.h"
#include "text/best_fit.h"

namespace tensoryard::text {
namespace {

constexpr int64_t kIgnored = -100;  // The label that torch's cross entropy leaves out.

using Numbers = Vector<const int64_t>;

// Documents are short and far apart, so the processor cannot foresee them. Ask for a later one's start.
// Unless this is inlined, GCC takes it for a function without effects, and drops the call.
[[gnu::always_inline]] inline void prefetch_ahead(const Numbers& addresses, size_t now) {
  constexpr size_t kDocumentsAhead = 6, kLines = 6, kLineBytes = 64;
  if (now + kDocumentsAhead >= addresses.size()) return;
  const auto* start = reinterpret_cast<const char*>(addresses(now + kDocumentsAhead));
  for (size_t line = 0; line < kLines; ++line) __builtin_prefetch(start + line * kLineBytes);
}

size_t pack(const Numbers& lengths, int64_t capacity, const Vector<uint16_t>& rows,
            const Vector<int64_t>& documents, const Vector<int64_t>& shared_rows) {
  const std::vector<Window> windows = best_fit({lengths.data(), lengths.size()}, capacity, rows.data());
  for (size_t i = 0; i < windows.size(); ++i) {
    documents(i) = windows[i].documents;
    shared_rows(i) = windows[i].shared_rows;
  }
  return windows.size();
}

bool bisect(const Numbers& marks, int64_t stride, int64_t finest_step, int64_t documents,
            const Numbers& positions, const Vector<int64_t>& firsts, const Vector<int64_t>& starts,
            const Vector<int64_t>& steps) {
  const int shift = std::countr_zero(static_cast<uint64_t>(stride));
  bool unfinished = false;
  for (size_t i = 0; i < positions.size(); ++i) {
    for (; steps(i) >= finest_step; steps(i) /= 2) {
      const int64_t probe = firsts(i) + steps(i);
      if (probe >= documents) continue;
      const int64_t start = steps(i) >= stride ? marks(probe >> shift) - 1 : -1;
      if (start < 0) break;  // Not known yet.
      if (start <= positions(i)) {
        firsts(i) = probe;
        starts(i) = start;
      }
    }
    unfinished |= steps(i) >= finest_step;
  }
  return unfinished;
}

nb::bytes members(const Vector<const uint16_t>& rows, const Numbers& starts, const Numbers& stops,
                  const Numbers& wanted, const Vector<int64_t>& counts) {
  constexpr int64_t kBlock = 32;
  std::vector<int64_t> found;
  {
    GilReleased released;
    const uint16_t* row_of = rows.data();
    for (size_t i = 0; i < wanted.size(); ++i) {
      const size_t before = found.size();
      const auto row = static_cast<uint16_t>(wanted(i));
      for (int64_t start = starts(i), stop = stops(i); start < stop; start += kBlock) {
        uint16_t any = start + kBlock > stop;
        if (!any) {  // Most blocks hold none, and this test is vectorised.
          for (int64_t at = 0; at < kBlock; ++at) any |= row_of[start + at] == row;
        }
        for (int64_t at = start; any && at < std::min(start + kBlock, stop); ++at) {
          if (row_of[at] == row) found.push_back(at);
        }
      }
      counts(i) = found.size() - before;
    }
  }
  return nb::bytes(found.data(), found.size() * sizeof(int64_t));
}

void trim(const Numbers& borders, const Numbers& skips, const Numbers& lengths, int64_t capacity,
          const Vector<int64_t>& firsts, const Vector<int64_t>& counts) {
  for (size_t row = 0; row < skips.size(); ++row) {
    const bool tails = skips(row) < 0;
    int64_t skip = skips(row), room = capacity;
    for (int64_t piece = borders(row); piece < borders(row + 1); ++piece) {
      const int64_t length = lengths(piece);
      firsts(piece) = tails ? length / capacity * capacity : std::min(skip, length);
      counts(piece) = std::min(length - firsts(piece), room);
      skip -= firsts(piece);
      room -= counts(piece);
    }
  }
}

// Calls `write(piece, out)` for each piece that is not empty, and `pad(out, end)` for the rest of each row.
void each_piece(const Numbers& borders, const Numbers& counts, int64_t capacity, int64_t* out, auto write,
                auto pad) {
  run_vectorised([&] {
    for (size_t row = 0; row + 1 < borders.size(); ++row) {
      int64_t *to = out + row * capacity, *end = to + capacity;
      for (int64_t piece = borders(row); piece < borders(row + 1); to += counts(piece++)) {
        if (counts(piece) > 0) write(piece, to);
      }
      pad(to, end);
    }
  });
}

// Calls `use` with a zero of the integer type that has this many bytes, negative for a signed one.
void with_integer(int kind, auto use) {
  switch (kind) {
    case 1:
      return use(uint8_t{});
    case 2:
      return use(uint16_t{});
    case 4:
      return use(uint32_t{});
    case 8:
      return use(uint64_t{});
    case -1:
      return use(int8_t{});
    case -2:
      return use(int16_t{});
    case -4:
      return use(int32_t{});
    case -8:
      return use(int64_t{});
  }
  throw std::invalid_argument("no such integer type");
}

void fill_tokens(const Numbers& borders, const Numbers& counts, int64_t capacity, const Vector<int64_t>& out,
                 const Numbers& addresses, const Numbers& stored, int kind, int64_t eos, int64_t padding,
                 bool as_labels) {
  with_integer(kind, [&]<typename Token>(Token) {
    const auto write = [&](int64_t piece, int64_t* to) {
      prefetch_ahead(addresses, piece);
      std::copy_n(reinterpret_cast<const Token*>(addresses(piece)), stored(piece), to);
      if (const int64_t end = stored(piece); end < counts(piece)) {
        to[end] = as_labels && end > 0 && to[end - 1] == kIgnored ? kIgnored : eos;
      }
      if (as_labels) to[0] = kIgnored;
    };
    const auto pad = [&](int64_t* to, int64_t* end) { std::fill(to, end, as_labels ? kIgnored : padding); };
    each_piece(borders, counts, capacity, out.data(), write, pad);
  });
}

void mask_labels(const Numbers& borders, const Numbers& counts, int64_t capacity, const Vector<int64_t>& out,
                 const Numbers& addresses, const Numbers& stored, int kind) {
  with_integer(kind, [&]<typename Flag>(Flag) {
    const auto write = [&](int64_t piece, int64_t* labels) {
      const auto* flags = reinterpret_cast<const Flag*>(addresses(piece));
      const int64_t count = stored(piece);
      for (int64_t i = 0; i < count; ++i) labels[i] = flags[i] ? labels[i] : kIgnored;
      if (0 < count && count < counts(piece) && !flags[count - 1]) labels[count] = kIgnored;  // The eos.
    };
    each_piece(borders, counts, capacity, out.data(), write, [](int64_t*, int64_t*) {});
  });
}

bool any_negative(const Numbers& addresses, const Numbers& counts, int kind) {
  bool found = false;
  with_integer(kind, [&]<typename Flag>(Flag) {
    if constexpr (std::is_signed_v<Flag>) {
      Flag bits = 0;
      for (size_t piece = 0; piece < addresses.size(); ++piece) {
        const auto* flags = reinterpret_cast<const Flag*>(addresses(piece));
        bits = std::accumulate(flags, flags + counts(piece), bits, std::bit_or<Flag>());
      }
      found = bits < 0;
    }
  });
  return found;
}

void fill_positions(const Numbers& borders, const Numbers& counts, int64_t capacity,
                    const Vector<int64_t>& out) {
  const auto count_up = [](int64_t* to, int64_t* end) { std::iota(to, end, int64_t{0}); };
  const auto write = [&](int64_t piece, int64_t* to) { count_up(to, to + counts(piece)); };
  each_piece(borders, counts, capacity, out.data(), write, count_up);
}

void pad_rows(const Numbers& addresses, const Numbers& sizes, const Numbers& widths,
              const Vector<const uint8_t>& padding, bool left, const Vector<uint8_t>& out) {
  uint8_t* row = out.data();
  for (size_t i = 0; i < addresses.size(); row += widths(i++)) {
    prefetch_ahead(addresses, i);
    const int64_t size = sizes(i), rest = widths(i) - size;
    std::copy_n(reinterpret_cast<const uint8_t*>(addresses(i)), size, left ? row + rest : row);
    std::copy_n(padding.data(), rest, left ? row : row + size);
  }
}

void bind(nb::module_ module) {
  module.def("best_fit", &pack, WithoutGil());
  module.def("bisect", &bisect, WithoutGil());
  module.def("members", &members);
  module.def("trim", &trim, WithoutGil());
  module.def("fill_tokens", &fill_tokens, WithoutGil());
  module.def("mask_labels", &mask_labels, WithoutGil());
  module.def("any_negative", &any_negative, WithoutGil());
  module.def("fill_positions", &fill_positions, WithoutGil());
  module.def("pad_rows", &pad_rows, WithoutGil());
}

const Submodule submodule("text", bind);

}  // namespace
}  // namespace tensoryard::text
