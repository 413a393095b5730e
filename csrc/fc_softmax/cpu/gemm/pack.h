// Reads a matrix where it lies, a panel of kLanes vectors at a time: to pack them as a GEMM's
// operand (gemm.h), or for a GEMV.
#pragma once

#include "cpu/transpose.h"
#include "fc_softmax/cpu/plan.h"

namespace torch_ext::fc_softmax::inline CPU_CAPABILITY {

// Dense vectors. Where there are fewer than kLanes, the last stands for the missing ones.
template <class T>
struct Panel {
  using A = Accumulator<T>;

  Panel(const Matrix& matrix, Range range, int64_t features) : features(features) {
    for (int64_t i = 0; i < kLanes<A>; ++i) {
      vectors[i] = matrix.row<T>(std::min(range.begin + i, range.end - 1));
    }
  }

  const T* vectors[kLanes<A>];
  int64_t features;
};

// Writes the dot products of the panel's vectors with `row`, which is padded with zeros.
template <class T, class A>
__attribute__((flatten)) void gemv(const Panel<T>& panel, const A* row, A* out,
                                   Prefetcher& prefetcher) {
  using V = Vec<A>;
  Prefetcher::Run ahead = prefetcher.advance(round_up(panel.features, kLanes<A>), row);
  constexpr int kAtOnce = std::min<int>(8, kLanes<A>);
  const auto fold_sums = [&](int first) {
    V sums[kAtOnce];
#pragma GCC unroll 8
    for (V& sum : sums) sum = V(0);
    for_each_step<kLanes<A>>(panel.features, [&](int64_t at, int64_t count) {
      const V values = V::loadu(row + at);
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i, ahead.first += ahead.stride) {
        __builtin_prefetch(ahead.first, 0, 2);
        sums[i] =
            at::vec::fmadd(values, load_widened(panel.vectors[first + i] + at, count), sums[i]);
      }
    });
    return fold_each<kAtOnce>([&](int i) { return sums[i]; }, std::plus());
  };
  fold_each<kLanes<A> / kAtOnce>([&](int part) { return fold_sums(part * kAtOnce); }, std::plus())
      .store(out);
}

// The vectors become columns of b, with k along the features.
template <class Gemm, class T, class A>
__attribute__((flatten)) void pack_b_transposed(const Panel<T>& panel, A* out, int64_t stride) {
  constexpr int64_t kVnni = Gemm::kVnni;
  for_each_step<kVnni * kLanes<A>>(panel.features, [&](int64_t at, int64_t count) {
    cpu::transpose_square<kLanes<A>>(
        [&](int64_t i) { return Gemm::load_words(panel.vectors[i] + at, count); },
        out + at / kVnni * stride, stride);
  });
}

// The vectors become rows of a, with k along the features.
template <class Gemm, class T, class A>
__attribute__((flatten)) void pack_a(const Panel<T>& panel, A* out, int64_t stride) {
  constexpr int64_t kVnni = Gemm::kVnni;
  for (const T* vector : panel.vectors) {
    for_each_step<kVnni * kLanes<A>>(panel.features, [&](int64_t at, int64_t count) {
      Gemm::load_words(vector + at, count).store(out + at / kVnni);
    });
    out += stride;
  }
}

// The vectors become rows of b, with k along the vectors: a word holds a feature of two of them.
template <class Gemm, class T, class A>
__attribute__((flatten)) void pack_b(const Panel<T>& panel, A* out, int64_t stride) {
  for (int64_t i = 0; i < kLanes<A>; i += 2, out += stride) {
    const T* even = panel.vectors[i];
    const T* odd = panel.vectors[i + 1];
    for_each_step<kLanes<A>>(panel.features, [&](int64_t at, int64_t count) {
      Gemm::pair_rows(load_widened(even + at, count), load_widened(odd + at, count))
          .store(out + at);
    });
  }
}

// Converts vectors of any strides to A, and pads each with zeros to whole registers. A column-major
// matrix fills `out` up to a multiple of kLanes vectors.
template <class T, class A>
__attribute__((flatten)) void widen(const Matrix matrix, Range range, int64_t features, A* out,
                                    int64_t stride) {
  const int64_t step = matrix.column_stride;
  if (step != 1 && matrix.row_stride == 1 && matrix.row_ids == nullptr && range.size() > 2) {
    for (int64_t at = 0; at < features; at += kLanes<A>) {
      const int64_t columns = features - at;
      const auto copy_square = [&](int64_t first, int64_t count) {
        const T* corner = matrix.row<T>(first) + at * step;
        const auto feature = [&](int64_t i) {
          if (i >= columns) return Vec<A>(0);
          __builtin_prefetch(corner + i * step + range.size(), 0, 2);  // for the next block
          return load_widened(corner + i * step, count);
        };
        cpu::transpose_square<kLanes<A>>(feature, out + (first - range.begin) * stride + at,
                                         stride);
      };
      int64_t first = range.begin;
      for (; first + kLanes<A> <= range.end; first += kLanes<A>) copy_square(first, kLanes<A>);
      if (first < range.end) copy_square(first, range.end - first);
    }
    return;
  }
  for (int64_t index = range.begin; index < range.end; ++index, out += stride) {
    const T* stored = matrix.row<T>(index);
    if (step == 1) {
      for_each_step<kLanes<A>>(features, [&](int64_t at, int64_t count) {
        load_widened(stored + at, count).store(out + at);
      });
    } else {
      if (features % kLanes<A> != 0) Vec<A>(0).store(out + features / kLanes<A> * kLanes<A>);
      for (int64_t at = 0; at < features; ++at) out[at] = stored[at * step];
    }
  }
}

}  // namespace torch_ext::fc_softmax::inline CPU_CAPABILITY
