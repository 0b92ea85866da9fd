#include "../binding.h"

namespace tensoryard {

void bind_images(nb::module_) {}

}  // namespace tensoryard
