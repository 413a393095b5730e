#include "core/launch.h"

#include <ATen/Version.h>
#include <torch/library.h>

#include <string>

namespace torch_ext {

Isa cpu_isa() {
  static const Isa isa = [] {
    const std::string name = at::get_cpu_capability();
    return name == "AVX512" ? Isa::AVX512 : name == "AVX2" ? Isa::AVX2 : Isa::DEFAULT;
  }();
  return isa;
}

TORCH_LIBRARY(torch_ext, library) {
  library.def("_cpu_instruction_set() -> str", []() -> std::string {
    return cpu_isa() == Isa::AVX512 ? "AVX-512" : cpu_isa() == Isa::AVX2 ? "AVX2" : "baseline";
  });
}

}  // namespace torch_ext
