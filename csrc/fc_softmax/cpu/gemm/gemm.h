// Small single-threaded matrix products, in the accumulator's type or in bfloat16.
//
// A policy's operands are arrays of *units*. A unit has the accumulator's size, and holds kPerUnit
// values that follow each other in depth. Shapes and strides count units.
#pragma once

#include <utility>

#include "fc_softmax/cpu/host/onednn.h"
#include "fc_softmax/cpu/memory.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

// The sums of a patch of the result stay in registers.
constexpr int64_t kPatchRows = 6;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int64_t kPatchVectors = 4;
#else
constexpr int64_t kPatchVectors = 2;
#endif

template <class A, int kRows, int kVectors>
void multiply_patch(const ProductShape& shape, const A* a, const A* b, A* c, Lookahead::Run ahead) {
  using V = Vec<A>;
  V sums[kRows * kVectors];
#pragma GCC unroll 24
  for (V& sum : sums) sum = V(0);
  const int64_t a_stride = shape.a_stride;
  for (int64_t left = shape.depth; left > 0; --left) {
    __builtin_prefetch(ahead.first, 0, 2);
    V right[kVectors];
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) right[j] = V::loadu(b + j * kLanes<A>);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = at::vec::fmadd(V(a[i / kVectors * a_stride]), right[i % kVectors], sums[i]);
    }
    ahead.first += ahead.stride;
    a += shape.a_depth_stride;
    b += shape.b_stride;
  }
  const int64_t c_stride = shape.c_stride;
  const bool accumulate = shape.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      const V sum = sums[i * kVectors + j];
      (accumulate ? sum + V::loadu(c + j * kLanes<A>) : sum).store(c + j * kLanes<A>);
    }
  }
}

// The next of the parts that make up `left`. The last two are alike, as a thin one is slow.
constexpr int64_t next_part(int64_t left, int64_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// A library's kernels would want a row-major left operand, and could not prefetch for us.
template <class A>
struct PlainProducts {
  using Acc = A;
  using Kept = A;
  static constexpr int64_t kPerUnit = 1;
  static constexpr int64_t kRowStep = 1;

  // A vector of units, made of `count` values that follow each other, and zeros.
  template <class T>
  static Vec<A> along(const T* values, int64_t count) {
    return load_widened(values, count);
  }

  // Columns are whole vectors.
  static void multiply(const ProductShape& shape, const A* a, const A* b, A* c, Lookahead& ahead) {
    static constexpr auto kPatches = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return std::array{
          multiply_patch<A, kIndex / kPatchVectors + 1, kIndex % kPatchVectors + 1>...};
    }(std::make_integer_sequence<int, kPatchRows * kPatchVectors>());
    for (int64_t column = 0, vectors = 0; column < shape.columns; column += vectors * kLanes<A>) {
      vectors = next_part((shape.columns - column) / kLanes<A>, kPatchVectors);
      for (int64_t row = 0, rows = 0; row < shape.rows; row += rows) {
        rows = next_part(shape.rows - row, kPatchRows);
        kPatches[(rows - 1) * kPatchVectors + vectors - 1](
            shape, a + row * shape.a_stride, b + column, c + row * shape.c_stride + column,
            ahead.advance(shape.depth, c));
      }
    }
  }

  static void release() {}
};

#ifdef CPU_CAPABILITY_AVX512
// In assembly, because the intrinsics could be inlined only into code that requires bfloat16.
struct Bfloat16Products {
  using Acc = float;
  using Kept = c10::BFloat16;
  static constexpr int64_t kPerUnit = 2;
  static constexpr int64_t kRowStep = 4;  // oneDNN compiles a kernel for every shape

  template <class T>
  static Vec<float> along(const T* values, int64_t count) {
    if constexpr (std::is_same_v<T, c10::BFloat16>) {
      return _mm512_castsi512_ps(Vec<T>::loadu(values, count));
    } else {
      return narrow(load_widened(values, std::min<int64_t>(count, 16)),
                    count > 16 ? load_widened(values + 16, count - 16) : Vec<float>(0));
    }
  }

  // A vector of units, made of two rows that follow each other in depth.
  static Vec<float> across(Vec<float> even, Vec<float> odd) {
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i both = _mm512_castps_si512(narrow(even, odd));
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(interleave, both));
  }

  // The left operand is row-major. Prefetching between smaller calls gains nothing.
  static void multiply(const ProductShape& shape, const float* a, const float* b, float* c,
                       Lookahead& /*ahead*/) {
    multiply_bfloat16(shape, a, b, c);
  }

  static void release() { release_matrix_unit(); }

 private:
  static __m512 narrow(__m512 low, __m512 high) {
    __m512 both;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(high), "v"(low));
    return both;
  }
};
#endif

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
