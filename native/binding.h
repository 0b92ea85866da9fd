// What the binding files share. Kernels themselves know nothing of Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>

namespace tensoryard {

namespace nb = nanobind;

template <typename T>
using Vector = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_images(nb::module_ module);
void bind_memory(nb::module_ module);
void bind_mixing(nb::module_ module);
void bind_rows(nb::module_ module);

}  // namespace tensoryard
