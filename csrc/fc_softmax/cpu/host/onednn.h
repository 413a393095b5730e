// oneDNN's single-threaded bfloat16 products, which use a matrix unit where there is one.
#pragma once

#include <cstdint>

namespace torch_ext::fc_softmax {

// c = a b, or c += a b. b and c are row-major.
struct ProductShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t a_stride;
  int64_t b_stride;
  int64_t c_stride;
  bool accumulate;
  int64_t a_depth_stride = 1;
};

// Each element of a and b is two bfloat16 values that follow each other in depth, and a is
// row-major. Call release_matrix_unit() when done.
void multiply_bfloat16(const ProductShape& shape, const float* a, const float* b, float* c);
void release_matrix_unit();
bool has_bfloat16_products();

}  // namespace torch_ext::fc_softmax
