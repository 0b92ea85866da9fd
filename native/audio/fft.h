// Fourier transforms of any size, many at once: each lane of a vector belongs to a transform of its own, so
// that no shuffles are needed. It is all in this header, to be compiled for the caller's instruction set.
#pragma once

#include <cmath>
#include <cstddef>
#include <numbers>
#include <utility>
#include <vector>

namespace tensoryard::audio {

constexpr size_t kLanes = 8;
using Lanes = float __attribute__((vector_size(4 * kLanes), aligned(4 * kLanes)));

struct Complex {
  Lanes re, im;
};

inline Complex operator+(const Complex& a, const Complex& b) { return {a.re + b.re, a.im + b.im}; }
inline Complex operator-(const Complex& a, const Complex& b) { return {a.re - b.re, a.im - b.im}; }
inline Complex operator*(const Complex& a, float factor) { return {a.re * factor, a.im * factor}; }
inline Complex times_i(const Complex& a) { return {-a.im, a.re}; }

// Stockham's algorithm, with a pass for each factor of the size.
class Fft {
 public:
  explicit Fft(size_t size) : size_(size), roots_(size), values_(size), results_(size), pairs_(size) {
    for (size_t k = 0; k < size; ++k) {
      const double angle = -2 * std::numbers::pi * k / size;
      roots_[k] = {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))};
    }
  }

  // Fill them, call `run`, and ask for them again.
  Complex* values() { return values_.data(); }

  void run() {
    for (size_t rest = size_, stride = 1; rest > 1;) {
      size_t radix = rest % 4 == 0 ? 4 : 2;
      while (rest % radix != 0) radix += radix == 2 ? 1 : 2;
      // With a constant, the compiler unrolls the usual cases.
      if (radix == 4) pass(4, rest, stride);
      else if (radix == 5) pass(5, rest, stride);
      else pass(radix, rest, stride);
      std::swap(values_, results_);
      rest /= radix;
      stride *= radix;
    }
  }

 private:
  struct Root {
    float cos, sin;
  };

  // Turns `stride` interleaved transforms of the size `rest` into `radix` times as many smaller ones.
  void pass(size_t radix, size_t rest, size_t stride) {
    const size_t apart = size_ / radix;
    for (size_t p = 0; p < rest / radix; ++p) {
      for (size_t q = 0; q < stride; ++q) {
        const Complex* in = &values_[p * stride + q];
        Complex* out = &results_[p * radix * stride + q];
        if (radix == 2) radix_2(in, apart, out, stride);
        else if (radix == 4) radix_4(in, apart, out, stride);
        else odd_radix(radix, in, apart, out, stride);
        for (size_t k = 1; k < radix && p > 0; ++k) {
          const Root root = roots_[p * k * stride];
          out[k * stride] = out[k * stride] * root.cos + times_i(out[k * stride]) * root.sin;
        }
      }
    }
  }

  static void radix_2(const Complex* in, size_t apart, Complex* out, size_t stride) {
    out[0] = in[0] + in[apart];
    out[stride] = in[0] - in[apart];
  }

  static void radix_4(const Complex* in, size_t apart, Complex* out, size_t stride) {
    const Complex even_sum = in[0] + in[2 * apart], even_difference = in[0] - in[2 * apart];
    const Complex odd_sum = in[apart] + in[3 * apart], odd_difference = times_i(in[apart] - in[3 * apart]);
    out[0] = even_sum + odd_sum;
    out[stride] = even_difference - odd_difference;
    out[2 * stride] = even_sum - odd_sum;
    out[3 * stride] = even_difference + odd_difference;
  }

  // Inputs j and radix - j share a cosine, and so do the outputs.
  void odd_radix(size_t radix, const Complex* in, size_t apart, Complex* out, size_t stride) {
    Complex total = in[0];
    for (size_t j = 1; j <= radix / 2; ++j) {
      pairs_[j] = in[j * apart] + in[(radix - j) * apart];
      pairs_[radix - j] = times_i(in[j * apart] - in[(radix - j) * apart]);
      total = total + pairs_[j];
    }
    out[0] = total;
    for (size_t k = 1; k <= radix / 2; ++k) {
      Complex cosines = in[0], sines{};
      for (size_t j = 1; j <= radix / 2; ++j) {
        const Root root = roots_[j * k % radix * apart];
        cosines = cosines + pairs_[j] * root.cos;
        sines = sines + pairs_[radix - j] * root.sin;
      }
      out[k * stride] = cosines + sines;
      out[(radix - k) * stride] = cosines - sines;
    }
  }

  size_t size_;
  std::vector<Root> roots_;
  std::vector<Complex> values_, results_, pairs_;
};

}  // namespace tensoryard::audio
