#include "binding/common.h"

NB_MODULE(_native, module) {
  // A daemon thread may still hold a compiled model when the interpreter exits.
  nb::set_leak_warnings(false);
  module.def("instruction_sets", [] {
    nb::list names;
    for (const headrace::Kernels* kernels : headrace::supported_kernels()) names.append(kernels->name);
    return names;
  });
  headrace::bind_weights(module);
  headrace::bind_memory(module);
  headrace::bind_operations(module);
  headrace::bind_elementwise(module);
  headrace::bind_moe(module);
  headrace::bind_sparse(module);
  headrace::bind_recurrent(module);
  headrace::bind_compiled_models(module);
}
