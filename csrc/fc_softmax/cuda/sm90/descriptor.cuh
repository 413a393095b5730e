// wgmma's matrix descriptors, which say where its B operand lies in shared memory.
#pragma once

#include <cstdint>

#include "fc_softmax/cuda/fused/ptx.cuh"

namespace torch_ext::fc_softmax::fused::sm90 {

// Moving the operand by 16 bytes adds one to `low`.
struct Descriptor {
  uint32_t low;
  uint32_t high;
};

// Rows of 128 bytes under the 128-byte swizzle. The next 64 columns are `panel` bytes on.
TE_PTX Descriptor describe_swizzled(uint32_t address, uint32_t panel) {
  constexpr uint32_t kSwizzle128 = 1U << 30;
  return {address / 16 | panel / 16 << 16, 8 * 128 / 16 | kSwizzle128};
}

// Rows of 16 bytes, or 8 values. wgmma's K is 16, and both of its halves read the same 8.
TE_PTX Descriptor describe_unswizzled(uint32_t address) {
  return {address / 16, 8 * 16 / 16};
}

TE_PTX Descriptor operator+(Descriptor descriptor, uint32_t bytes) {
  return {descriptor.low + bytes / 16, descriptor.high};
}

}  // namespace torch_ext::fc_softmax::fused::sm90
