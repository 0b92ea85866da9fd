// Packing documents into sequences by best fit. Loader states depend on the result, so it is a stored format
// (docs/reference/sequences.md): no constant or tie-break here may change.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace tensoryard::text {

constexpr uint16_t kNoRow = 0xFFFF;  // For a document that leaves no tail: it is empty, or fills whole rows.

// Neighbouring documents that are packed together.
struct Window {
  int64_t documents;
  int64_t shared_rows;  // Those that hold the documents' tails.
};

// Cuts `lengths` into windows. A document's tail is what is left of it after whole rows of `capacity` tokens;
// `rows` gets the shared row that holds it, counted within its window.
std::vector<Window> best_fit(std::span<const int64_t> lengths, int64_t capacity, uint16_t* rows);

}  // namespace tensoryard::text
