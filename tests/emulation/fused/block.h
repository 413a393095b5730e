// A block's dynamic shared memory, and Hopper's barriers that wait on its use.
//
// Asynchronous work is done as late as the kernel allows, and memory that it is about to write
// holds NaNs until then. A missing or misplaced wait therefore shows in the results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "../scheduler.h"

namespace torch_ext::emulation {

inline void require(bool condition, const char* otherwise) {
  if (!condition) abort_with(otherwise);
}

constexpr int kMaxThreads = 1024;
constexpr uint32_t kSharedBegin = 16;  // CUDA promises no wider alignment
constexpr uint32_t kChunk = 16;        // the bytes that a swizzle keeps together

// As run_grid. Each block starts with NaNs in its shared memory.
void run_grid_with_shared_memory(dim3 grid, dim3 block, int bytes,
                                 const std::function<void()>& kernel);

// These check bounds and alignment.
std::byte* shared_at(uint32_t address, uint32_t bytes, uint32_t alignment);
void poison_shared(uint32_t address, uint32_t bytes);

// In rows of `width` bytes, a swizzle flips a chunk's place by the address's bits from 7 on.
constexpr uint32_t swizzled(uint32_t address, uint32_t width) {
  return address ^ ((address >> 7) & (width / kChunk - 1)) * kChunk;
}

// An mbarrier's phase ends once all its arrivals have come, and all the bytes that they announced.
void init_mbarrier(uint32_t address, int arrivals);
void arrive_at_mbarrier(uint32_t address, uint32_t announced_bytes);
void wait_for_mbarrier(uint32_t address, uint32_t parity);

// Starts a copy to shared memory. write() runs once a thread waits for the mbarrier.
void start_load(uint32_t to, uint32_t bytes, uint32_t mbarrier, std::function<void()> write);

void arrive_at_named_barrier(int id, int threads, bool waits);

}  // namespace torch_ext::emulation
