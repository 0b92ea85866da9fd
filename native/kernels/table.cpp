#include "table.h"

#include <atomic>
#include <stdexcept>

#include "image/canvas.h"
#include "image/edits.h"
#include "image/jpeg/bits.h"
#include "image/output.h"
#include "image/resize.h"
#include "image/warp.h"
#include "image/yuv.h"

namespace tensoryard {
namespace {

Kernels portable_table() {
  Kernels table{};
  table.name = "portable";
  table.vector_bits = 128;
  table.resize = image::resize_portable;
  table.convert_colours = image::convert_by_resizing;
  table.mirror = image::mirror_portable;
  table.warp_rows = image::warp_rows_portable;
  table.edit_colours = image::edit_colours_portable;
  table.normalise = image::normalise_portable;
  table.unstuff = image::jpeg::unstuff_portable;
  table.yuv_to_rgb = image::yuv_to_rgb_portable;
  return table;
}

struct Definition {
  const char* name;
  std::string base;
  bool (*is_supported)();
  void (*fill)(Kernels&);
};

// In a function, so that it exists before any other file's InstructionSet is made.
std::vector<Definition>& definitions() {
  static std::vector<Definition> all;
  return all;
}

// Each comes after its base, so the best is last.
std::vector<Kernels> supported_tables() {
  std::vector<Kernels> tables{portable_table()};
  for (size_t base = 0; base < tables.size(); ++base) {
    for (const Definition& set : definitions()) {
      if (set.base != tables[base].name || !set.is_supported()) continue;
      Kernels table = tables[base];
      table.name = set.name;
      set.fill(table);
      tables.push_back(table);
    }
  }
  return tables;
}

struct Choice {
  const std::vector<Kernels> tables = supported_tables();
  std::atomic<const Kernels*> chosen = &tables.back();
};

Choice& choice() {
  static Choice& only = *new Choice;  // Never destroyed: threads may still run kernels at exit.
  return only;
}

}  // namespace

InstructionSet::InstructionSet(const char* name, const char* base, bool (*is_supported)(),
                               void (*fill)(Kernels&)) {
  definitions().push_back({name, base, is_supported, fill});
}

const Kernels& kernels() { return *choice().chosen.load(std::memory_order_relaxed); }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels& table : choice().tables) names.push_back(table.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels& table : choice().tables) {
    if (table.name != name) continue;
    choice().chosen = &table;
    return;
  }
  throw std::invalid_argument("this CPU has no instruction set named " + name);
}

}  // namespace tensoryard
