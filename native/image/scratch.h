// Working memory for one image at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace tensoryard::image {

// Hands out uninitialised arrays from one block that is reused for every image, because fresh pages cost
// more than decoding into them. What does not fit is allocated apart and freed by clear().
class Scratch {
 public:
  // With a capacity of 0 every array is its own allocation, whose bounds a sanitizer can watch.
  explicit Scratch(size_t capacity) : block_(allocate(capacity)), capacity_(capacity) {}

  template <typename T>
  T* take(size_t count) {
    const size_t size = count * sizeof(T), start = (used_ + kAlignment - 1) / kAlignment * kAlignment;
    if (start + size > capacity_) return reinterpret_cast<T*>(overflow_.emplace_back(allocate(size)).get());
    used_ = start + size;
    return reinterpret_cast<T*>(block_.get() + start);
  }

  void clear() {
    used_ = 0;
    overflow_.clear();
  }

  // Gives back what is taken while it lives, so that the next step finds the same memory in the cache.
  class Loan {
   public:
    explicit Loan(Scratch& scratch)
        : scratch_(scratch), used_(scratch.used_), overflows_(scratch.overflow_.size()) {}
    Loan(const Loan&) = delete;
    ~Loan() {
      scratch_.used_ = used_;
      scratch_.overflow_.resize(overflows_);
    }

   private:
    Scratch& scratch_;
    size_t used_, overflows_;
  };

 private:
  static constexpr size_t kAlignment = 64;

  struct Free {
    void operator()(std::byte* bytes) const { operator delete (bytes, std::align_val_t{kAlignment}); }
  };
  using Block = std::unique_ptr<std::byte, Free>;

  static Block allocate(size_t size) {
    return Block(static_cast<std::byte*>(operator new (size, std::align_val_t{kAlignment})));
  }

  Block block_;
  size_t capacity_, used_ = 0;
  std::vector<Block> overflow_;
};

}  // namespace tensoryard::image
