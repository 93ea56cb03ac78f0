// Helpers shared by the parts of the Python binding. src/headrace/_native.pyi declares the module's types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/compiled_model.h"

namespace nb = nanobind;

namespace headrace {

template <class T, std::size_t Dimensions>
using Array = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;

template <class T>
using Output = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

using Indices = Array<std::int32_t, 1>;

// A binding lists one of these two for each argument of a function, in order. Python may pass None only for an
// `optional` argument.
inline const auto required = nb::arg();
inline const auto optional = nb::arg().none();

auto span_of(const auto& array) { return std::span(array.data(), array.size()); }

inline nb::object view_memory(std::span<std::byte> memory) {
  return nb::steal(PyMemoryView_FromMemory(reinterpret_cast<char*>(memory.data()), std::ssize(memory), PyBUF_WRITE));
}

void bind_weights(nb::module_& module);
void bind_memory(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_elementwise(nb::module_& module);
void bind_moe(nb::module_& module);
void bind_sparse(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_compiled_models(nb::module_& module);

}  // namespace headrace
