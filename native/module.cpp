#include <map>
#include <string>

#include "binding.h"

namespace {

// In a function, so that it exists before any other file's Submodule is made.
auto& submodules() {
  static std::map<std::string, void (*)(nanobind::module_)> all;
  return all;
}

}  // namespace

tensoryard::Submodule::Submodule(const char* name, void (*bind)(nb::module_)) { submodules()[name] = bind; }

NB_MODULE(_native, module) {
  for (const auto& [name, bind] : submodules()) bind(module.def_submodule(name.c_str()));
}
