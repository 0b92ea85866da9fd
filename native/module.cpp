#include "binding.h"

NB_MODULE(_native, module) {
  tensoryard::bind_images(module.def_submodule("images"));
  tensoryard::bind_memory(module.def_submodule("memory"));
  tensoryard::bind_mixing(module.def_submodule("mixing"));
  tensoryard::bind_rows(module.def_submodule("rows"));
}
