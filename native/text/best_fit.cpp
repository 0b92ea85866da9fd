#include "text/best_fit.h"

#include <algorithm>
#include <numeric>

namespace tensoryard::text {
namespace {

// A window starts small, which keeps a sequence's documents near each other on disk, and doubles until its
// padding is at most one token in kTokensPerPadding.
constexpr int64_t kFewestRows = 16, kMostRows = 4096;
constexpr int64_t kTokensPerPadding = 256;

struct Tail {
  uint32_t length, document;
};

struct OpenRow {
  uint32_t room;
  uint16_t number;
};

class Packer {
 public:
  explicit Packer(int64_t capacity) : capacity_(capacity) {}

  // Packs the next window, which starts with the first of `lengths`.
  Window pack_window(std::span<const int64_t> lengths, uint16_t* rows) {
    tails_.clear();
    size_t count = 0;
    int64_t tokens = 0, tail_tokens = 0;
    for (int64_t goal = kFewestRows;; goal *= 2) {
      // Stopping just short of whole rows leaves the last row nearly full.
      for (; count < lengths.size() && (count == 0 || tokens + lengths[count] <= goal * capacity_); ++count) {
        const int64_t tail = lengths[count] < capacity_ ? lengths[count] : lengths[count] % capacity_;
        if (tail > 0) tails_.push_back({static_cast<uint32_t>(tail), static_cast<uint32_t>(count)});
        rows[count] = kNoRow;
        tokens += lengths[count];
        tail_tokens += tail;
      }
      const bool last_try = goal == kMostRows || count == lengths.size();
      const auto is_tight = [&](int64_t shared_rows) {
        return (shared_rows * capacity_ - tail_tokens) * kTokensPerPadding <= tokens;
      };
      if (!last_try && !is_tight((tail_tokens + capacity_ - 1) / capacity_))
        continue;  // No packing could be.
      const int64_t shared_rows = place_tails(rows);
      if (last_try || is_tight(shared_rows)) return {static_cast<int64_t>(count), shared_rows};
    }
  }

 private:
  // Longest first, and in the table's order among equals.
  void sort_tails() {
    sorted_ = tails_;
    if (static_cast<int64_t>(tails_.size()) * 32 < capacity_) {
      std::ranges::stable_sort(sorted_, std::greater{}, &Tail::length);
      return;
    }
    starts_.assign(capacity_ + 1, 0);
    for (const Tail& tail : tails_) ++starts_[capacity_ - tail.length];
    std::exclusive_scan(starts_.begin(), starts_.end(), starts_.begin(), 0u);
    for (const Tail& tail : tails_) sorted_[starts_[capacity_ - tail.length]++] = tail;
  }

  // Each tail goes to the row with the least room that holds it; among equals, to the one filled last.
  int64_t place_tails(uint16_t* rows) {
    sort_tails();
    open_.clear();  // Sorted by room. Full rows leave.
    uint16_t count = 0;
    size_t best = 0;
    for (const Tail& tail : sorted_) {
      // Tails only get shorter, so the best row is near the one before.
      while (best > 0 && open_[best - 1].room >= tail.length) --best;
      while (best < open_.size() && open_[best].room < tail.length) ++best;
      if (best == open_.size()) open_.push_back({static_cast<uint32_t>(capacity_), count++});
      const auto row = open_.begin() + best;
      rows[tail.document] = row->number;
      row->room -= tail.length;
      if (row->room == 0) {
        open_.erase(row);
      } else if (best > 0 && row[-1].room >= row->room) {
        std::rotate(std::ranges::lower_bound(open_.begin(), row, row->room, {}, &OpenRow::room), row,
                    row + 1);
      }
    }
    return count;
  }

  int64_t capacity_;
  std::vector<Tail> tails_, sorted_;
  std::vector<uint32_t> starts_;
  std::vector<OpenRow> open_;
};

}  // namespace

std::vector<Window> best_fit(std::span<const int64_t> lengths, int64_t capacity, uint16_t* rows) {
  Packer packer(capacity);
  std::vector<Window> windows;
  for (size_t done = 0; done < lengths.size(); done += windows.back().documents) {
    windows.push_back(packer.pack_window(lengths.subspan(done), rows + done));
  }
  return windows;
}

}  // namespace tensoryard::text
