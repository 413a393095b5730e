// Small single-threaded GEMMs, c[m, n] (+)= a[m, k] b[k, n], in the accumulator's type or in
// bfloat16. A sweep takes one of the two structs below as its template argument.
//
// Operands are arrays of *words*. A word has the accumulator's size, and holds kVnni values that
// follow each other along k: the VNNI layout. k and the strides count words.
#pragma once

#include <utility>

#include "cpu/transpose.h"
#include "fc_softmax/cpu/host/onednn.h"
#include "fc_softmax/cpu/memory.h"
#include "fc_softmax/cpu/tuning.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// A corner of c, of kRows x kRegisters registers, which stay in place over all of k.
template <class A, int kRows, int kRegisters>
void microkernel(const GemmShape& shape, const A* a, const A* b, A* c, Prefetcher::Run ahead) {
  using V = Vec<A>;
  V sums[kRows * kRegisters];
#pragma GCC unroll 24
  for (V& sum : sums) sum = V(0);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) __builtin_prefetch(c + i * shape.c_stride, /*for writing*/ 1);
  const int64_t a_stride = shape.a_stride;
  for (int64_t left = shape.k; left > 0; --left) {
    __builtin_prefetch(ahead.first, 0, 2);
    V right[kRegisters];
#pragma GCC unroll 4
    for (int j = 0; j < kRegisters; ++j) right[j] = V::loadu(b + j * kLanes<A>);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kRegisters; ++i) {
      sums[i] = at::vec::fmadd(V(a[i / kRegisters * a_stride]), right[i % kRegisters], sums[i]);
    }
    ahead.first += ahead.stride;
    a += shape.a_k_stride;
    b += shape.b_stride;
  }
  const int64_t c_stride = shape.c_stride;
  const bool accumulate = shape.accumulate;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i, c += c_stride) {
#pragma GCC unroll 4
    for (int j = 0; j < kRegisters; ++j) {
      const V sum = sums[i * kRegisters + j];
      (accumulate ? sum + V::loadu(c + j * kLanes<A>) : sum).store(c + j * kLanes<A>);
    }
  }
}

// The size of the next part of `left`. The last two parts are evened out, as a small one is slow.
constexpr int64_t next_part(int64_t left, int64_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

// Our own GEMM. A library's would want a row-major a, and could not prefetch for us.
template <class A>
struct FmaGemm {
  using Acc = A;
  using Value = A;  // of the operands, and of kept exponentials
  static constexpr int64_t kVnni = 1;
  static constexpr int64_t kMStep = 1;  // m is a multiple of this

  // A register of words from `count` consecutive values, padded with zeros.
  template <class T>
  static Vec<A> load_words(const T* values, int64_t count) {
    return load_widened(values, count);
  }

  // n is whole registers.
  static void multiply(const GemmShape& shape, const A* a, const A* b, A* c,
                       Prefetcher& prefetcher) {
    static constexpr auto kMicrokernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      return std::array{
          microkernel<A, kIndex / kMicroRegisters + 1, kIndex % kMicroRegisters + 1>...};
    }(std::make_integer_sequence<int, kMicroRows * kMicroRegisters>());
    for (int64_t column = 0, registers = 0; column < shape.n; column += registers * kLanes<A>) {
      registers = next_part((shape.n - column) / kLanes<A>, kMicroRegisters);
      for (int64_t row = 0, rows = 0; row < shape.m; row += rows) {
        rows = next_part(shape.m - row, kMicroRows);
        kMicrokernels[(rows - 1) * kMicroRegisters + registers - 1](
            shape, a + row * shape.a_stride, b + column, c + row * shape.c_stride + column,
            prefetcher.advance(shape.k, c));
      }
    }
  }

  // The same where a is a tile of accumulators, or its transpose. Here k counts values, not words.
  static void multiply_tile(const GemmShape& shape, const A* a, const A* b, A* c, A* /*buffer*/,
                            Prefetcher& prefetcher) {
    multiply(shape, a, b, c, prefetcher);
  }

  static void release() {}
};

#ifdef CPU_CAPABILITY_AVX512
// oneDNN's GEMM. The conversions are in assembly, because their intrinsics could be inlined only
// into code that requires bfloat16 instructions.
struct Bfloat16Gemm {
  using Acc = float;
  using Value = c10::BFloat16;
  static constexpr int64_t kVnni = 2;
  static constexpr int64_t kMStep = 4;  // oneDNN compiles a kernel for every shape

  template <class T>
  static Vec<float> load_words(const T* values, int64_t count) {
    if constexpr (std::is_same_v<T, c10::BFloat16>) {
      return _mm512_castsi512_ps(Vec<T>::loadu(values, count));
    } else {
      return narrow(load_widened(values, std::min<int64_t>(count, 16)),
                    count > 16 ? load_widened(values + 16, count - 16) : Vec<float>(0));
    }
  }

  // A register of words from two rows that follow each other along k.
  static Vec<float> pair_rows(Vec<float> even, Vec<float> odd) {
    const __m512i interleave =
        _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8, 23, 7, 22, 6,
                         21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    const __m512i both = _mm512_castps_si512(narrow(even, odd));
    return _mm512_castsi512_ps(_mm512_permutexvar_epi16(interleave, both));
  }

  // a is row-major. Prefetching between smaller calls gains nothing.
  static void multiply(const GemmShape& shape, const float* a, const float* b, float* c,
                       Prefetcher& /*prefetcher*/) {
    multiply_bfloat16(shape, a, b, c);
  }

  // Packs the tile into `buffer` first. The tile has zeros up to kMStep rows and whole registers.
  static void multiply_tile(GemmShape shape, const float* a, const float* b, float* c,
                            float* buffer, Prefetcher& prefetcher) {
    constexpr int64_t kWords = kLanes<float>;
    const bool is_transposed = shape.a_k_stride != 1;
    const int64_t tile_stride = is_transposed ? shape.a_k_stride : shape.a_stride;
    if (is_transposed) {
      shape.m = round_up(shape.m, kWords);
      shape.k /= kVnni;
      shape.a_stride = round_up(shape.k, kWords);
      for (int64_t k = 0; k < shape.k; k += kWords) {
        for (int64_t m = 0; m < shape.m; m += kWords) {
          const auto words = [=](int64_t i) {
            const float* even = a + (k + i) * kVnni * tile_stride + m;
            return pair_rows(Vec<float>::loadu(even), Vec<float>::loadu(even + tile_stride));
          };
          cpu::transpose_square<kWords>(words, buffer + m * shape.a_stride + k, shape.a_stride);
        }
      }
    } else {
      shape.k = round_up(shape.k, kWords) / kVnni;
      shape.a_stride = tile_stride / kVnni;
      for (int64_t m = 0; m < shape.m; ++m) {
        for (int64_t k = 0; k < shape.k; k += kWords) {
          load_words(a + m * tile_stride + k * kVnni, kVnni * kWords)
              .store(buffer + m * shape.a_stride + k);
        }
      }
    }
    multiply(shape, buffer, b, c, prefetcher);
  }

  static void release() { release_amx(); }

 private:
  static __m512 narrow(__m512 low, __m512 high) {
    __m512 both;
    asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(both) : "v"(high), "v"(low));
    return both;
  }
};
#endif

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
