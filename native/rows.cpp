// Copies of scattered rows. Python has checked every index before a kernel sees it.
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <future>
#include <memory>
#include <numeric>
#include <span>
#include <stdexcept>
#include <string_view>
#include <thread>
#include <vector>

#include "binding.h"
#include "kernels/table.h"
#include "kernels/vectorised.h"
#include "rows_add.h"

namespace tensoryard {
namespace {

// Kernels take it by reference: dropping a copy would take the GIL.
using Int64s = Vector<const int64_t>;

constexpr size_t kLine = 64;
constexpr size_t kLinesAhead = 128;          // Enough prefetches in flight to hide the latency of memory.
constexpr size_t kBytesPerThread = 1 << 20;  // Below this, starting a thread costs more than it saves.
constexpr size_t kBytesPerTask = 512 << 10;
constexpr size_t kTargetAhead = 2048;  // The bytes of a gather's result that are fetched before their turn.
// The least bytes to stream. A smaller result is still in a near cache when it is used.
constexpr size_t kStreamedGather = 4 << 20, kStreamedSpans = 16 << 20, kStreamedScatter = 1 << 20;
constexpr size_t kShortestStreamedSpan = 16 * kLine;  // Of those whose ends are not whole lines.

bool can_stream() { return kernels().stream_lines != nullptr; }

void stream_span(uint8_t* to, const uint8_t* from, size_t bytes) {
  const size_t at = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  std::memcpy(to, from, at);
  const size_t lines = (bytes - at) / kLine * kLine;
  kernels().stream_lines(to + at, from + at, lines);
  std::memcpy(to + at + lines, from + at + lines, bytes - at - lines);
}

// Into the second-level cache, which can wait for more lines at once than the first.
void fetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// The ways to copy one row, each while fetching `next`, a row whose turn comes soon. Of a long one the
// start is enough: the processor goes on by itself.

template <size_t kChunk>  // For kChunk to 2 * kChunk bytes: two moves, which may overlap.
struct ShortRow {
  static void copy(uint8_t* to, const uint8_t* from, size_t bytes, const uint8_t* next) {
    fetch(next);
    std::memcpy(to, from, kChunk);
    if (bytes == kChunk) return;
    fetch(next + bytes - 1);
    std::memcpy(to + bytes - kChunk, from + bytes - kChunk, kChunk);
  }
};

struct LongRow {
  static void copy(uint8_t* to, const uint8_t* from, size_t bytes, const uint8_t* next) {
    __builtin_prefetch(next);
    std::memcpy(to, from, bytes);
  }
};

struct StreamedRow {  // For a target made of whole, aligned lines.
  static void copy(uint8_t* to, const uint8_t* from, size_t bytes, const uint8_t* next) {
    __builtin_prefetch(next);
    kernels().stream_lines(to, from, bytes);
  }
};

struct StreamedSpan {  // For a long row at any address.
  static void copy(uint8_t* to, const uint8_t* from, size_t bytes, const uint8_t* next) {
    fetch(next);
    stream_span(to, from, bytes);
  }
};

// Reads its target too, so it fetches more of the next one.
template <typename T>
struct AddedRow {
  [[gnu::always_inline]] static void copy(uint8_t* to, const uint8_t* from, size_t bytes,
                                          const uint8_t* next) {
    if (bytes == sizeof(T)) return add_elements<T>(to, from, sizeof(T));  // A table of counts, say.
    for (size_t at = 0; at < std::min(bytes, 8 * kLine); at += kLine) __builtin_prefetch(next + at, 1);
    add_elements<T>(to, from, bytes);
  }
};

template <typename Work>
void with_added_row(std::string_view dtype, Work work) {
  if (dtype == "float32") return work(AddedRow<float>{});
  if (dtype == "float64") return work(AddedRow<double>{});
  if (dtype == "float16") return work(AddedRow<Float16>{});
  if (dtype == "bfloat16") return work(AddedRow<BFloat16>{});
  if (dtype == "uint8") return work(AddedRow<uint8_t>{});
  if (dtype == "uint16") return work(AddedRow<uint16_t>{});
  if (dtype == "uint32") return work(AddedRow<uint32_t>{});
  if (dtype == "uint64") return work(AddedRow<uint64_t>{});
  throw std::invalid_argument("rows of this dtype cannot be added");
}

template <typename Work>
void with_cached_row(size_t bytes, Work work) {
  if (bytes > 128) return work(LongRow{});
  if (bytes >= 64) return work(ShortRow<64>{});
  if (bytes >= 32) return work(ShortRow<32>{});
  if (bytes >= 16) return work(ShortRow<16>{});
  if (bytes >= 8) return work(ShortRow<8>{});
  if (bytes >= 4) return work(ShortRow<4>{});
  if (bytes >= 2) return work(ShortRow<2>{});
  if (bytes == 1) return work(ShortRow<1>{});
}

// Row i is the table's row index[i] on one side, and the i-th of the packed rows on the other.
struct Rows {
  uintptr_t base;
  size_t stride;
  const int64_t* index;
  size_t count;
  size_t bytes;
  uintptr_t packed;

  uint8_t* in_table(size_t i) const { return reinterpret_cast<uint8_t*>(base + index[i] * stride); }
  uint8_t* in_packed(size_t i, size_t at = 0) const {
    return reinterpret_cast<uint8_t*>(packed + i * bytes + at);
  }
  size_t traffic() const { return count * std::max(bytes, kLine); }
  size_t ahead() const { return std::max<size_t>(1, kLinesAhead * kLine / std::max(bytes, kLine)); }
};

size_t useful_threads(size_t bytes, size_t threads) {
  return std::max<size_t>(1, std::min(threads, bytes / kBytesPerThread));
}

// Linux often queues a new thread behind its parent, for longer than a whole copy takes. So this one is kept
// off its parent's core until it runs.
template <typename Work>
void start_on_another_core(Work work) {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    std::promise<void> placed;
    std::thread thread([work, allowed, when_placed = placed.get_future()] {
      when_placed.wait();
      sched_setaffinity(0, sizeof(allowed), &allowed);
      work();
    });
    CPU_CLR(sched_getcpu(), &allowed);
    pthread_setaffinity_np(thread.native_handle(), sizeof(allowed), &allowed);
    placed.set_value();
    return thread.detach();
  }
#endif
  std::thread(work).detach();
}

// Calls work(0) to work(tasks - 1), each on whichever thread is free. Threads last for one call only, so a
// forked child inherits no broken pool. One that starts too late to find a task is not waited for.
template <typename Work>
void run_tasks(size_t tasks, size_t threads, Work work) {
  struct Progress {
    std::atomic<size_t> claimed = 0, finished = 0;
    std::promise<void> all_finished;
  };
  const auto progress = std::make_shared<Progress>();
  const auto serve = [progress, tasks, threads, &work] {
    for (size_t task; (task = progress->claimed++) < tasks;) {
      work(task);
      if (can_stream()) kernels().finish_streaming();
      if (++progress->finished == tasks && threads > 1) progress->all_finished.set_value();
    }
  };
  try {
    for (size_t t = 1; t < threads; ++t) start_on_another_core(serve);
  } catch (const std::exception&) {  // The process is out of threads, so fewer do the work.
  }
  serve();
  if (progress->finished < tasks) progress->all_finished.get_future().wait();
}

template <typename Row>
void gather_range(const Rows rows, size_t first, size_t stop) {
  const size_t ahead = rows.ahead();
  for (size_t i = first; i < stop; ++i) {
    if (!std::is_same_v<Row, StreamedSpan>) __builtin_prefetch(rows.in_packed(i, kTargetAhead), 1);
    Row::copy(rows.in_packed(i), rows.in_table(i), rows.bytes, rows.in_table(std::min(i + ahead, stop - 1)));
  }
}

template <>
void gather_range<StreamedRow>(const Rows rows, size_t first, size_t stop) {
  const std::span index(rows.index + first, stop - first);
  kernels().stream_rows(rows.in_packed(first), rows.base, rows.stride, index, rows.bytes);
}

void gather(uintptr_t base, size_t stride, const Int64s& index, size_t row_bytes, uintptr_t out,
            size_t threads) {
  const Rows rows{base, stride, index.data(), index.size(), row_bytes, out};
  threads = useful_threads(rows.traffic(), threads);
  const size_t tasks = threads == 1 ? 1 : std::min(rows.count, rows.traffic() / kBytesPerTask);
  const auto run = [&]<typename Row>(Row) {
    run_tasks(tasks, threads, [&](size_t task) {
      gather_range<Row>(rows, rows.count * task / tasks, rows.count * (task + 1) / tasks);
    });
  };
  if (can_stream() && rows.count * row_bytes >= kStreamedGather) {
    if ((out | row_bytes) % kLine == 0) return run(StreamedRow{});
    if (row_bytes >= kShortestStreamedSpan) return run(StreamedSpan{});
  }
  with_cached_row(row_bytes, run);
}

// Every table row belongs to one share, and a share is written in order, so the last of equal indices wins.
template <typename Row>
void scatter_share(const Rows rows, size_t share, size_t shares) {
  constexpr size_t kBatch = 4096;
  const size_t ahead = rows.ahead();
  if (shares == 1 && !std::is_same_v<Row, StreamedRow>) {
    for (size_t i = 0; i < rows.count; ++i)
      Row::copy(rows.in_table(i), rows.in_packed(i), rows.bytes,
                rows.in_table(std::min(i + ahead, rows.count - 1)));
    return;
  }
  size_t own[kBatch];
  for (size_t i = 0; i < rows.count;) {
    size_t found = 0;
    for (; i < rows.count && found < kBatch; ++i) {
      // Hashing the page spreads any index evenly, and keeps two threads from writing to one line.
      const uint32_t hash = (reinterpret_cast<uintptr_t>(rows.in_table(i)) >> 12) * 0x9E3779B1u;
      own[found] = i;
      found += (uint64_t{hash} * shares >> 32) == share;
    }
    for (size_t k = 0; k < found; ++k) {
      const size_t next = own[std::min(k + ahead, found - 1)];
      Row::copy(rows.in_table(own[k]), rows.in_packed(own[k]), rows.bytes,
                std::is_same_v<Row, StreamedRow> ? rows.in_packed(next) : rows.in_table(next));
    }
  }
}

void scatter(uintptr_t base, size_t stride, const Int64s& index, size_t row_bytes, uintptr_t values,
             size_t threads) {
  const Rows rows{base, stride, index.data(), index.size(), row_bytes, values};
  threads = useful_threads(rows.traffic(), threads);
  const auto run = [&]<typename Row>(Row) {
    run_tasks(threads, threads, [&](size_t share) { scatter_share<Row>(rows, share, threads); });
  };
  if (can_stream() && rows.count * row_bytes >= kStreamedScatter && (base | stride | row_bytes) % kLine == 0)
    return run(StreamedRow{});
  with_cached_row(row_bytes, run);
}

void add(uintptr_t base, size_t stride, const Int64s& index, size_t row_bytes, uintptr_t values,
         size_t threads, const char* dtype) {
  const Rows rows{base, stride, index.data(), index.size(), row_bytes, values};
  threads = useful_threads(rows.traffic(), threads);
  with_added_row(dtype, [&]<typename Row>(Row) {
    run_tasks(threads, threads,
              [&](size_t share) { run_vectorised([&] { scatter_share<Row>(rows, share, threads); }); });
  });
}

// Tasks are equal runs of bytes, however uneven the spans are. One thread copies the spans in order.
void copy_spans(const Int64s& sources, const Int64s& targets, const Int64s& sizes, size_t threads) {
  std::vector<size_t> starts(sizes.size() + 1);
  std::partial_sum(sizes.data(), sizes.data() + sizes.size(), starts.begin() + 1);
  const size_t total = starts.back();
  const bool streamed = can_stream() && total >= kStreamedSpans;
  run_tasks((total + kBytesPerTask - 1) / kBytesPerTask, useful_threads(total, threads), [&](size_t task) {
    const size_t first = task * kBytesPerTask, stop = std::min(total, first + kBytesPerTask);
    for (size_t i = std::ranges::upper_bound(starts, first) - starts.begin() - 1; starts[i] < stop; ++i) {
      const size_t skipped = std::max(starts[i], first) - starts[i];
      const size_t bytes = std::min(starts[i + 1], stop) - starts[i] - skipped;
      auto* to = reinterpret_cast<uint8_t*>(targets(i) + skipped);
      const auto* from = reinterpret_cast<const uint8_t*>(sources(i) + skipped);
      if (streamed && bytes >= kShortestStreamedSpan)
        stream_span(to, from, bytes);
      else if (bytes != 0)
        std::memcpy(to, from, bytes);
    }
  });
}

// A fault on a mapped file waits for the disk, and reads far more than a row. So if a sample finds rows that
// are not in memory, this asks for exactly the pages of all of them at once.
void page_in(uintptr_t base, size_t stride, const Int64s& index, size_t row_bytes) {
#ifdef __linux__
  constexpr size_t kSamples = 16;
  static const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  const auto row = [&](size_t i) { return base + index(i) * stride; };
  const auto page = [&](size_t i) { return reinterpret_cast<void*>(row(i) - row(i) % page_size); };
  unsigned char resident = 1;
  for (size_t i = 0; i < index.size() && (resident & 1); i += index.size() / kSamples + 1)
    mincore(page(i), 1, &resident);
  if (resident & 1) return;
  for (size_t i = 0; i < index.size(); ++i) madvise(page(i), row(i) % page_size + row_bytes, MADV_WILLNEED);
#endif
}

// One pass, because this is most of the time that starting a transfer takes.
bool copy_in_range(const Int64s& values, const Vector<int64_t>& out, int64_t largest) {
  const int64_t* from = values.data();
  int64_t* to = out.data();
  uint64_t signs = 0;
  for (size_t i = 0, count = values.size(); i < count; ++i) {
    const uint64_t value = to[i] = from[i];
    signs |= value | (largest - value);
  }
  return signs >> 63 == 0;
}

}  // namespace

static void bind_rows(nb::module_ module) {
  module.def("copy_in_range", &copy_in_range);
  module.def("gather", &gather, WithoutGil());
  module.def("scatter", &scatter, WithoutGil());
  module.def("add", &add, WithoutGil());
  module.def("copy_spans", &copy_spans, WithoutGil());
  module.def("page_in", &page_in, WithoutGil());
}

static const Submodule submodule("rows", bind_rows);

}  // namespace tensoryard
