// Launches a kernel on a CUDA device as a build without nvcc does. It needs no GPU.
#include <iostream>

#include "core/launch.h"

C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)

namespace torch_ext {

Isa cpu_isa() {
  return Isa::DEFAULT;
}

template <Isa isa, class Args>
void cpu_kernel(const Args& /*args*/) {
  std::cout << "ran on the CPU\n";
}

}  // namespace torch_ext

int main() try {
  torch_ext::launch(c10::Device(c10::kCUDA, 0), 0);
} catch (const c10::Error& error) {
  std::cout << error.what_without_backtrace() << '\n';
}
