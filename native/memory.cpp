// File mappings that hold no descriptor, which Python's mmap offers only from 3.13.
#include <sys/mman.h>

#include <cerrno>

#include "binding.h"

namespace tensoryard {
namespace {

struct Mapping {
  void* start;
  size_t size;
  ~Mapping() { munmap(start, size); }
};

nb::ndarray<nb::numpy, const uint8_t, nb::ndim<1>> map_file(int descriptor, size_t size) {
  void* start = mmap(nullptr, size, PROT_READ, MAP_SHARED, descriptor, 0);
  if (start == MAP_FAILED) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  nb::capsule owner(new Mapping{start, size},
                    [](void* mapping) noexcept { delete static_cast<Mapping*>(mapping); });
  return {static_cast<const uint8_t*>(start), {size}, owner};
}

nb::object view(uintptr_t address, Py_ssize_t size) {
  static char nothing;
  char* start = size == 0 ? &nothing : reinterpret_cast<char*>(address);
  return nb::steal(PyMemoryView_FromMemory(start, size, PyBUF_READ));
}

}  // namespace

void bind_memory(nb::module_ module) {
  module.def("map_file", &map_file);
  module.def("view", &view);
}

}  // namespace tensoryard
