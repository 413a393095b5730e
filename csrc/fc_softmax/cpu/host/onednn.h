// oneDNN's single-threaded bfloat16 GEMM, which uses AMX where the CPU has it.
#pragma once

#include <cstdint>

namespace torch_ext::fc_softmax {

// c[m, n] = a[m, k] b[k, n], or c += a b. b and c are row-major.
struct GemmShape {
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t a_stride;
  int64_t b_stride;
  int64_t c_stride;
  bool accumulate;
  int64_t a_k_stride = 1;
};

// Each element of a and b is two bfloat16 values that follow each other along k, and a is
// row-major. A thread calls release_amx() when it is done.
void multiply_bfloat16(const GemmShape& shape, const float* a, const float* b, float* c);
void release_amx();
bool has_bfloat16_gemm();

}  // namespace torch_ext::fc_softmax
