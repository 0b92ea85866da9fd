// A libFuzzer target for the streaming copies. Besides what the sanitizers catch, it checks their results.
#include <algorithm>
#include <cstring>
#include <memory>

#include "choices.h"
#include "kernels/table.h"
#include "streaming.h"

using namespace tensoryard;
using namespace tensoryard::image;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  Choices choose({data, size});
  const size_t bytes = 64 * choose.between(1, 20), stride = bytes + choose.between(0, 70);
  const int64_t table_rows = choose.between(1, 4);
  Buffer table((table_rows - 1) * stride + bytes), expected;
  for (uint8_t& byte : table) byte = choose.between(0, 255);
  std::vector<int64_t> index(choose.between(1, 40));
  for (int64_t& row : index) {
    row = choose.between(0, table_rows - 1);
    expected.insert(expected.end(), &table[row * stride], &table[row * stride] + bytes);
  }
  const std::unique_ptr<void, decltype(&std::free)> memory(std::aligned_alloc(64, expected.size()),
                                                           std::free);
  auto* out = static_cast<uint8_t*>(memory.get());
  const size_t skipped = choose.between(1, 64), length = choose.between(0, expected.size());

  for (const std::string& set : instruction_sets()) {
    use_instruction_set(set);
    Buffer copy(skipped + length);
    StreamingCopier().copy(copy.data() + skipped, expected.data(), length);
    check(std::equal(copy.begin() + skipped, copy.end(), expected.begin()), "any bytes are copied");
    if (!kernels().stream_rows) continue;
    std::memset(out, 0, expected.size());
    kernels().stream_rows(out, reinterpret_cast<uintptr_t>(table.data()), stride, index, bytes);
    kernels().finish_streaming();
    check(std::memcmp(out, expected.data(), expected.size()) == 0, "streamed rows are the table's");
    std::memset(out, 0, expected.size());
    kernels().stream_lines(out, expected.data(), expected.size());
    kernels().finish_streaming();
    check(std::memcmp(out, expected.data(), expected.size()) == 0, "streamed lines are copies");
  }
  return 0;
}
