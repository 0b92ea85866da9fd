// What the binding files share. Kernels themselves know nothing of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <unistd.h>

#include <cstdint>

namespace tensoryard {

namespace nb = nanobind;

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

// Like nb::gil_scoped_release, but safe in a thread that outlives the interpreter. Python before 3.14 ends
// such a thread by unwinding its stack, which aborts the process if a destructor is on it.
class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  ~GilReleased() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

using WithoutGil = nb::call_guard<GilReleased>;

// A file adds a submodule to the extension by defining one of these at namespace scope.
struct Submodule {
  Submodule(const char* name, void (*bind)(nb::module_));
};

}  // namespace tensoryard
