// A libFuzzer target for decode_flac(), and for log_mel() on whatever that gives. Besides what the sanitizers
// catch, it checks that every instruction set gives the same numbers.
//
// An input is eight bytes of choices, and then the frames of a FLAC file, whose start is made here.
#include <cstdlib>
#include <vector>

#include "audio/flac.h"
#include "audio/log_mel.h"
#include "kernels/table.h"

using namespace tensoryard;

namespace {

constexpr size_t kChoices = 8;

std::vector<uint8_t> file_of(std::span<const uint8_t> choices, std::span<const uint8_t> frames) {
  std::vector<uint8_t> file = {'f', 'L', 'a', 'C', 0x80, 0, 0, 34};  // STREAMINFO is the last block.
  file.resize(file.size() + 34);
  file[20] = choices[0];  // The channels, and the bits of a sample.
  file[21] = choices[1];
  file.insert(file.end(), {0xFF, 0xF8});
  // An odd last choice makes the input a whole file, to damage the metadata too.
  file.resize(choices[7] % 2 ? 4 : file.size());
  file.insert(file.end(), frames.begin(), frames.end());
  return file;
}

std::vector<float> features_of(std::span<const uint8_t> choices, std::span<const uint8_t> file) {
  std::vector<float> samples(choices[2] + 1);
  audio::decode_flac(file, samples);
  const int64_t length = samples.size() + choices[3], hop = choices[4] + 1;
  const size_t mels = choices[5] % 4 + 1, frames = std::max<int64_t>(length / hop, 1);
  const std::vector<float> window(choices[6] % 64 + 2, 1), filters(mels * (window.size() / 2 + 1), 1);
  std::vector<float> out(mels * frames);
  audio::log_mel({samples, length, window, hop, filters.data(), mels, frames, out.data()});
  out.insert(out.end(), samples.begin(), samples.end());
  return out;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size < kChoices) return 0;
  const std::span<const uint8_t> choices(data, kChoices);
  const std::vector<uint8_t> file = file_of(choices, {data + kChoices, size - kChoices});
  use_instruction_set("portable");
  const std::vector<float> portable = features_of(choices, file);
  for (const std::string& set : instruction_sets()) {
    use_instruction_set(set);
    if (set != "portable" && features_of(choices, file) != portable) std::abort();
  }
  return 0;
}
