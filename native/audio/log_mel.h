// Log-mel spectrograms, scaled as Whisper's are. transforms/_log_mel.py makes the window and the filters.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace tensoryard::audio {

struct Job {
  std::span<const float> samples;  // Zeros follow them, up to `length`.
  int64_t length;
  std::span<const float> window;
  int64_t hop;
  const float* filters;  // (mels, bins)
  size_t mels, frames;
  float* out;  // (mels, frames)

  size_t bins() const { return window.size() / 2 + 1; }
  int64_t start_of(size_t frame) const { return frame * hop - window.size() / 2; }

  // The sound is mirrored at both of its ends.
  float sample(int64_t at) const {
    const int64_t period = std::max<int64_t>(2 * (length - 1), 1);
    at = std::abs(at) % period;
    at = at < length ? at : period - at;
    return at < std::ssize(samples) ? samples[at] : 0;
  }
};

void log_mel(const Job& job);

}  // namespace tensoryard::audio
