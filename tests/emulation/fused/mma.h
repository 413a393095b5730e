// The instructions of the main loop on mma.sync. Those for a whole warp are carried out by the lane
// that is first to go on, while the others still wait with their operands.
#pragma once

#include <cstdint>

namespace torch_ext::emulation::mma {

// Writes only when the thread waits for the copy's group.
void cp_async(uint32_t to, const void* from, bool exists);
void cp_async_commit();
void cp_async_wait(int groups_still_running);
bool has_copies();

void ldmatrix(uint32_t* matrices, uint32_t row, bool transposed);

// One thread's view of d += a b, where a is 16 x 16 and b is 16 x 8.
void multiply(float* d, const uint32_t* a, const uint32_t* b, bool bfloat16);

}  // namespace torch_ext::emulation::mma
