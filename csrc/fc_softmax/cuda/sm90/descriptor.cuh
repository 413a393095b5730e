// How a warpgroup's product (wgmma) is told where its right operand lies in shared memory.
#pragma once

#include <cstdint>

#define TE_PTX __device__ __forceinline__

namespace torch_ext::fc_softmax::hopper {

// Moving the operand by 16 bytes adds one to `low`.
struct Descriptor {
  uint32_t low;
  uint32_t high;
};

// Swizzled rows of 128 bytes. The next 64 columns are `panel` bytes on.
TE_PTX Descriptor describe_panels(uint32_t address, uint32_t panel) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  return {address / 16 | panel / 16 << 16, 8 * 128 / 16 | kSwizzle128};
}

// Plain rows of 16 bytes, which serve as both halves of the depth.
TE_PTX Descriptor describe_strip(uint32_t address) {
  return {address / 16, 8 * 16 / 16};
}

TE_PTX Descriptor operator+(Descriptor descriptor, uint32_t bytes) {
  return {descriptor.low + bytes / 16, descriptor.high};
}

}  // namespace torch_ext::fc_softmax::hopper
