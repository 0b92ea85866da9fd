// Arrays whose memory is released without running any Python code.
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <stdexcept>

#include "binding.h"

namespace tensoryard {
namespace {

struct Mapping {
  void* start;
  size_t size;
  ~Mapping() { munmap(start, size); }
};

// The mapping holds no descriptor, which Python's mmap offers only from 3.13.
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

// The Pythons that conda builds lack os.memfd_create.
int create_file(const char* name) {
  const int descriptor = memfd_create(name, MFD_CLOEXEC);
  if (descriptor < 0) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  return descriptor;
}

nb::object view(uintptr_t address, Py_ssize_t size) {
  static char nothing;
  char* start = size == 0 ? &nothing : reinterpret_cast<char*>(address);
  return nb::steal(PyMemoryView_FromMemory(start, size, PyBUF_READ));
}

nb::bytes copy(uintptr_t address, size_t size) { return nb::bytes(reinterpret_cast<void*>(address), size); }

// The bytes of each span or, if `as_text`, its UTF-8 as a str, in which lone surrogates pass.
nb::list copies(const Vector<const int64_t>& addresses, const Vector<const int64_t>& sizes, bool as_text) {
  if (sizes.size() != addresses.size()) throw std::invalid_argument("unequal lengths");
  nb::list values;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const char* start = reinterpret_cast<const char*>(addresses(i));
    PyObject* value = as_text ? PyUnicode_DecodeUTF8(start, sizes(i), "surrogatepass")
                              : PyBytes_FromStringAndSize(start, sizes(i));
    if (!value) throw nb::python_error();
    values.append(nb::steal(value));
  }
  return values;
}

// A block of a BufferPool that is in use. A finalizer written in Python could return it too, but would
// swallow each Ctrl-C that arrives while it runs.
struct Loan {
  static constexpr size_t kLargeBlocks = 4;  // This many of the largest block may be idle beyond the rooms.

  uintptr_t address;
  nb::object block;
  nb::weakref shelf;  // A dict of idle blocks by address, oldest first.
  nb::dict rooms;     // Its values are numbers of bytes and of blocks, which add up to what may be idle.

  bool overfull(nb::dict idle) const {
    if (idle.size() <= kLargeBlocks) return false;
    size_t total = 0, largest = 0, most_bytes = 0, most_blocks = 0;
    for (auto [_, other] : idle) {
      total += nb::len(other);
      largest = std::max(largest, nb::len(other));
    }
    for (auto [_, room] : rooms) {
      most_bytes += nb::cast<size_t>(room[0]);
      most_blocks += nb::cast<size_t>(room[1]);
    }
    return idle.size() > most_blocks || total > most_bytes + kLargeBlocks * largest;
  }

  void give_back() const {
    nb::object alive = shelf();
    if (alive.is_none()) return;
    auto idle = nb::borrow<nb::dict>(alive);
    idle[nb::int_(address)] = block;
    while (overfull(idle)) {
      nb::object oldest = nb::borrow((*idle.begin()).first);
      nb::del(idle[oldest]);
    }
  }
};

// It holds the GIL throughout, so no two threads get one block.
nb::object pop_smallest(nb::dict shelf, size_t least, size_t most) {
  nb::object address, block;
  for (auto [key, other] : shelf) {
    if (const size_t size = nb::len(other); least <= size && size <= most)
      address = nb::borrow(key), block = nb::borrow(other), most = size;
  }
  if (!block) return nb::none();
  nb::del(shelf[address]);
  return nb::make_tuple(address, block);
}

nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>> lend(uintptr_t address, size_t size, nb::object block,
                                                  nb::handle shelf, nb::dict rooms) {
  nb::capsule owner(new Loan{address, block, nb::weakref(shelf), rooms}, [](void* pointer) noexcept {
    nb::error_scope exception_in_flight;
    auto* loan = static_cast<Loan*>(pointer);
    try {
      loan->give_back();
    } catch (const std::exception&) {  // Out of memory: the block is freed instead.
    }
    delete loan;
  });
  return {reinterpret_cast<uint8_t*>(address), {size}, owner};
}

}  // namespace

static void bind_memory(nb::module_ module) {
  module.def("map_file", &map_file);
  module.def("create_file", &create_file);
  module.def("pop_smallest", &pop_smallest);
  module.def("lend", &lend);
  module.def("view", &view);
  module.def("copy", &copy);
  module.def("copies", &copies);
}

static const Submodule submodule("memory", bind_memory);

}  // namespace tensoryard
