// Local files, without the GIL: reading stretches of many, with one descriptor at a time, and filling the
// buffer of a direct write.
#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <stdexcept>
#include <string>
#include <string_view>

#include "binding.h"
#include "streaming.h"

namespace tensoryard {
namespace {

class OpenFile {
 public:
  OpenFile() = default;
  OpenFile(const OpenFile&) = delete;
  ~OpenFile() { close(); }

  // Whether `path` is now open. Without O_NONBLOCK, a pipe in a file's place would wait for ever.
  bool open(const std::string& path) {
    if (descriptor_ >= 0 && path == path_) return true;
    close();
    path_ = path;
    descriptor_ = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    return descriptor_ >= 0 && ::fstat(descriptor_, &status_) == 0;
  }

  int64_t size() const { return status_.st_size; }

  bool read(char* into, int64_t start, int64_t size) const {
    while (size > 0) {
      const ssize_t count = ::pread(descriptor_, into, size, start);
      if (count < 0 && errno == EINTR) continue;
      if (count <= 0) return false;
      into += count, start += count, size -= count;
    }
    return true;
  }

 private:
  void close() {
    if (descriptor_ >= 0) ::close(descriptor_);
    descriptor_ = -1;
  }

  std::string path_;
  int descriptor_ = -1;
  struct stat status_{};
};

// A leading "../" drops the folder's last name, even if that is a link.
std::string joined(std::string_view folder, std::string_view name) {
  for (; name.substr(0, 3) == "../"; name.remove_prefix(3)) folder = folder.substr(0, folder.rfind('/'));
  return std::string(folder).append("/").append(name);
}

// Read i is sizes[i] bytes from starts[i] on into addresses[i], of the file in `folder` whose name is at
// names[i] and which must have file_sizes[i] bytes. Returns the first read that fails, or -1.
int64_t read_all(const nb::bytes& folder, const Vector<const int64_t>& names,
                 const Vector<const int64_t>& name_sizes, const Vector<const int64_t>& file_sizes,
                 const Vector<const int64_t>& starts, const Vector<const int64_t>& sizes,
                 const Vector<const int64_t>& addresses) {
  const size_t count = names.size();
  for (const auto* each : {&name_sizes, &file_sizes, &starts, &sizes, &addresses})
    if (each->size() != count) throw std::invalid_argument("unequal lengths");
  const std::string_view root(folder.c_str(), folder.size());
  const GilReleased released;
  OpenFile file;
  for (size_t i = 0; i < count; ++i) {
    const std::string_view name(reinterpret_cast<const char*>(names(i)), name_sizes(i));
    if (!file.open(joined(root, name)) || file.size() != file_sizes(i)) return i;
    if (!file.read(reinterpret_cast<char*>(addresses(i)), starts(i), sizes(i))) return i;
  }
  return -1;
}

// Only the disk reads the buffer of a direct write, so the bytes skip the cache on their way there.
void fill_buffer(const Vector<uint8_t>& buffer, size_t start, const Vector<const uint8_t>& data) {
  if (start > buffer.size() || data.size() > buffer.size() - start)
    throw std::out_of_range("the bytes do not fit in the buffer");
  StreamingCopier().copy(buffer.data() + start, data.data(), data.size());
}

const Submodule submodule("files", [](nb::module_ module) {
  module.def("read", &read_all);
  module.def("fill_buffer", &fill_buffer, nb::arg().noconvert(), nb::arg(), nb::arg(), WithoutGil());
});

}  // namespace
}  // namespace tensoryard
