// Small single-threaded matrix products, C = A B or C += A B, all row-major.
//
// A policy names the accumulator and operand types, and turns accumulator-typed data into a left
// or right operand: in `scratch` if that takes a conversion, and otherwise in place.
#pragma once

#include <c10/util/BFloat16.h>

#include <algorithm>
#include <cstdint>

#ifdef CPU_CAPABILITY_AVX512
#include <immintrin.h>
#endif

#include "fc_softmax/cpu_math.h"
#include "fc_softmax/products.h"
#include "fc_softmax/tile_kernels.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

using fc_softmax::multiply;

// oneDNN has no float64, and a BLAS call on so small a block spends most of its time packing.
// This takes kRows rows by two vectors at a time, and leaves the last rows to smaller kernels.
template <int kRows = Vec<double>::size() == 8 ? 12 : 6>
void multiply(const ProductShape& shape, const double* a, const double* b, double* c) {
  using V = Vec<double>;
  const int64_t whole = shape.rows / kRows * kRows;
  for (int64_t column = 0; column < shape.columns; column += 2 * V::size()) {
    for (int64_t row = 0; row < whole; row += kRows) {
      V sums[2 * kRows];
      std::fill_n(sums, 2 * kRows, V(0));
      for (int64_t k = 0; k < shape.depth; ++k) {
        const double* right = b + k * shape.b_stride + column;
#pragma GCC unroll 24
        for (int i = 0; i < 2 * kRows; ++i) {
          sums[i] = at::vec::fmadd(V(a[(row + i / 2) * shape.a_stride + k]),
                                   V::loadu(right + i % 2 * V::size()), sums[i]);
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < 2 * kRows; ++i) {
        double* out = c + (row + i / 2) * shape.c_stride + column + i % 2 * V::size();
        (shape.accumulate ? V::loadu(out) + sums[i] : sums[i]).store(out);
      }
    }
  }
  if constexpr (kRows > 1) {
    ProductShape rest = shape;
    rest.rows -= whole;
    multiply<std::max(kRows / 3, 1)>(rest, a + whole * shape.a_stride, b,
                                     c + whole * shape.c_stride);
  }
}

template <class T>
struct PlainProducts {
  using Acc = T;
  using Operand = T;
  static constexpr int64_t kDepthStep = 1;

  static const T* left(const T* values, int64_t /*count*/, T* /*scratch*/) { return values; }
  static const T* right(const T* values, int64_t /*depth*/, T* /*scratch*/) { return values; }
  static void release() {}
};

#ifdef CPU_CAPABILITY_AVX512
struct Bfloat16Products {
  using Acc = float;
  using Operand = c10::BFloat16;
  static constexpr int64_t kDepthStep = 2;

  // `count` is a multiple of 16.
  __attribute__((target("avx512bf16"))) static const Operand* left(const float* values,
                                                                   int64_t count,
                                                                   Operand* scratch) {
    for (int64_t i = 0; i < count; i += 16) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(scratch + i),
                          (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(values + i)));
    }
    return scratch;
  }

  // [depth, kBlockRows] becomes [depth / 2, kBlockRows, 2], as the dot-product instructions read
  // it.
  __attribute__((target("avx512bf16"))) static const Operand* right(const float* values,
                                                                    int64_t depth,
                                                                    Operand* scratch) {
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    for (int64_t pair = 0; pair < depth * kBlockRows; pair += 2 * kBlockRows) {
      for (int64_t i = 0; i < kBlockRows; i += 16) {
        const __m512 even = _mm512_loadu_ps(values + pair + i);
        const __m512 odd = _mm512_loadu_ps(values + pair + kBlockRows + i);
        const auto both = (__m512i)_mm512_cvtne2ps_pbh(odd, even);
        _mm512_storeu_si512(scratch + pair + 2 * i, _mm512_permutexvar_epi16(interleave, both));
      }
    }
    return scratch;
  }

  static void release() { release_matrix_unit(); }
};
#endif

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
