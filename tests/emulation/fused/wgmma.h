// A warpgroup's asynchronous products, with the left operand in registers. Each warp works out its
// own 16 rows when it waits for them, and reads the operands only then.
#pragma once

#include <cstdint>

namespace torch_ext::emulation::wgmma {

constexpr int kMaxColumns = 256;

// One thread's view of d (+)= a b, where a is 64 x 16 and b is 16 x columns.
struct Product {
  float* d;           // columns / 2 entries
  const uint32_t* a;  // four pairs
  uint64_t b;         // a descriptor
  int columns;
  bool bfloat16;    // or else float16
  bool transposed;  // b's columns, not its depth, are contiguous
  bool accumulate;
};

void fence();
void start(const Product& product);
void commit();
void wait(int groups_still_running);
bool has_products();

}  // namespace torch_ext::emulation::wgmma
