#include "log_mel.h"

#include <cstring>

#include "fft.h"
#include "kernels/vectorised.h"

namespace tensoryard::audio {
namespace {

constexpr float kLeastPower = 1e-10f, kLeastLog = -10, kRange = 8;
constexpr size_t kBlock = 2 * kLanes;  // Frames in a transform: half as its real part, half as its imaginary.

// The bins where a filter is not 0.
struct Band {
  size_t first, stop;
};

std::vector<Band> bands_of(const Job& job) {
  std::vector<Band> bands;
  for (size_t mel = 0; mel < job.mels; ++mel) {
    const float* weights = job.filters + mel * job.bins();
    Band band{0, job.bins()};
    while (band.first < band.stop && weights[band.first] == 0) ++band.first;
    while (band.first < band.stop && weights[band.stop - 1] == 0) --band.stop;
    bands.push_back(band);
  }
  return bands;
}

void load_frames(const Job& job, size_t first, Complex* values) {
  const int64_t size = job.window.size();
  const int64_t start = job.start_of(first), stop = job.start_of(first + kBlock - 1) + size;
  const bool is_inside = start >= 0 && stop <= std::ssize(job.samples);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t at = start + i;
    Complex value;
    if (is_inside) {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        value.re[lane] = job.samples[at + lane * job.hop];
        value.im[lane] = job.samples[at + (kLanes + lane) * job.hop];
      }
    } else {
      for (size_t lane = 0; lane < kLanes; ++lane) {
        value.re[lane] = job.sample(at + lane * job.hop);
        value.im[lane] = job.sample(at + (kLanes + lane) * job.hop);
      }
    }
    values[i] = value * job.window[i];
  }
}

// A real signal's spectrum is symmetric, which tells the two halves of the block apart again.
void separate_powers(const Complex* spectrum, size_t size, std::span<Complex> powers) {
  for (size_t bin = 0; bin < powers.size(); ++bin) {
    const Complex& mirrored = spectrum[bin == 0 ? 0 : size - bin];
    const Complex sum = spectrum[bin] + mirrored, difference = spectrum[bin] - mirrored;
    powers[bin] = Complex{sum.re * sum.re + difference.im * difference.im,
                          sum.im * sum.im + difference.re * difference.re} * 0.25f;
  }
}

// Within 1e-6, by the series of atanh on a mantissa around 1.
void to_log10(Lanes& power) {
  using Bits = int32_t __attribute__((vector_size(sizeof(Lanes))));
  constexpr int32_t kRootOfHalf = 0x3F3504F3;
  power = power > kLeastPower ? power : kLeastPower;
  const Bits bits = (Bits)power, exponent = (bits - kRootOfHalf) >> 23;
  const Lanes mantissa = (Lanes)(bits - (exponent << 23));
  const Lanes z = (mantissa - 1) / (mantissa + 1), square = z * z;
  const Lanes natural = z * (2 + square * (2.f / 3 + square * (2.f / 5 + square * (2.f / 7))));
  power = (natural + __builtin_convertvector(exponent, Lanes) * std::numbers::ln2_v<float>) *
          std::numbers::log10e_v<float>;
}

// Writes the logarithms of the first `frames`, and returns the largest.
float write_logs(const Job& job, size_t frames) {
  Fft fft(job.window.size());
  std::vector<Complex> powers(job.bins());
  const std::vector<Band> bands = bands_of(job);
  float largest[kBlock];
  std::ranges::fill(largest, kLeastLog);
  for (size_t first = 0; first < frames; first += kBlock) {
    load_frames(job, first, fft.values());
    fft.run();
    separate_powers(fft.values(), job.window.size(), powers);
    const size_t count = std::min(kBlock, frames - first);
    for (size_t mel = 0; mel < job.mels; ++mel) {
      Complex total{};
      for (size_t bin = bands[mel].first; bin < bands[mel].stop; ++bin) {
        total = total + powers[bin] * job.filters[mel * job.bins() + bin];
      }
      to_log10(total.re);
      to_log10(total.im);
      float* logs = job.out + mel * job.frames + first;
      std::memcpy(logs, &total, count * sizeof(float));
      for (size_t i = 0; i < count; ++i) largest[i] = std::max(largest[i], logs[i]);
    }
  }
  return std::ranges::max(largest);
}

void run(const Job& job) {
  // Frames that see only the zeros behind the sound are not transformed.
  const size_t last_heard = (job.samples.size() + job.window.size() / 2) / job.hop;
  const size_t heard = std::min(job.frames, last_heard + 1);
  const float least = std::max(write_logs(job, heard) - kRange, kLeastLog);
  for (float* row = job.out; row < job.out + job.mels * job.frames; row += job.frames) {
    for (size_t i = 0; i < heard; ++i) row[i] = (std::max(row[i], least) + 4) / 4;
    std::fill(row + heard, row + job.frames, (least + 4) / 4);
  }
}

}  // namespace

void log_mel(const Job& job) {
  run_vectorised([&] { run(job); });
}

}  // namespace tensoryard::audio
