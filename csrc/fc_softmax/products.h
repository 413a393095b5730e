// oneDNN's single-threaded products: c = a b, or c += a b, all row-major.
#pragma once

#include <c10/util/BFloat16.h>

#include <cstdint>

namespace torch_ext::fc_softmax {

struct ProductShape {
  int64_t rows;
  int64_t columns;
  int64_t depth;
  int64_t a_stride;
  int64_t b_stride;
  int64_t c_stride;
  bool accumulate;
};

void multiply(const ProductShape& shape, const float* a, const float* b, float* c);

// b holds pairs of consecutive depths side by side. Call release_matrix_unit() when done.
void multiply(const ProductShape& shape, const c10::BFloat16* a, const c10::BFloat16* b, float* c);
void release_matrix_unit();
bool has_bfloat16_products();

}  // namespace torch_ext::fc_softmax
