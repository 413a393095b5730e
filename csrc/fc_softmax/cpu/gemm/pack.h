// Reading a matrix where it lies, a strip of kLanes vectors at a time.
#pragma once

#include "fc_softmax/cpu/plan.h"
#include "fc_softmax/cpu/vec.h"

namespace torch_ext::fc_softmax {
inline namespace CPU_CAPABILITY {

// Dense vectors. Where there are fewer than kLanes, the last stands for the missing ones.
template <class T>
struct Strip {
  using A = Accumulator<T>;

  Strip(const Matrix& matrix, Range range, int64_t features) : features(features) {
    for (int64_t i = 0; i < kLanes<A>; ++i) {
      vectors[i] = matrix.row<T>(std::min(range.begin + i, range.end - 1));
    }
  }

  const T* vectors[kLanes<A>];
  int64_t features;
};

// Writes the dot products of `row`, which is padded with zeros, with the strip's vectors.
template <class T, class A>
__attribute__((flatten)) void multiply_thin(const A* row, const Strip<T>& strip, A* out,
                                            Lookahead& lookahead) {
  using V = Vec<A>;
  Lookahead::Run ahead = lookahead.advance(round_up(strip.features, kLanes<A>), row);
  constexpr int kAtOnce = std::min<int>(8, kLanes<A>);
  const auto fold_sums = [&](int first) {
    V sums[kAtOnce];
#pragma GCC unroll 8
    for (V& sum : sums) sum = V(0);
    for_each_step<kLanes<A>>(strip.features, [&](int64_t at, int64_t count) {
      const V values = V::loadu(row + at);
#pragma GCC unroll 8
      for (int i = 0; i < kAtOnce; ++i, ahead.first += ahead.stride) {
        __builtin_prefetch(ahead.first, 0, 2);
        sums[i] =
            at::vec::fmadd(values, load_widened(strip.vectors[first + i] + at, count), sums[i]);
      }
    });
    return fold_each<kAtOnce>([&](int i) { return sums[i]; }, std::plus());
  };
  fold_each<kLanes<A> / kAtOnce>([&](int part) { return fold_sums(part * kAtOnce); }, std::plus())
      .store(out);
}

// The strip as columns of a right operand.
template <class Products, class T, class A>
__attribute__((flatten)) void pack_columns(const Strip<T>& strip, A* out, int64_t pitch) {
  constexpr int64_t kPerUnit = Products::kPerUnit;
  for_each_step<kPerUnit * kLanes<A>>(strip.features, [&](int64_t at, int64_t count) {
    transpose_square([&](int64_t i) { return Products::along(strip.vectors[i] + at, count); },
                     out + at / kPerUnit * pitch, pitch);
  });
}

// The next tile's part of a feature, in a transposed weight.
template <class T>
TE_HOST_DEVICE void fetch_after(const T* values, int64_t count) {
  for (int64_t at = 0; at < count; at += kCacheLine / sizeof(T))
    __builtin_prefetch(values + count + at, 0, 2);
}

// As pack_columns, for a matrix that lies transposed already.
template <class Products, class T, class A>
__attribute__((flatten)) void copy_columns(const Matrix matrix, Range range, int64_t features,
                                           A* out, int64_t pitch) {
  const int64_t step = matrix.column_stride;
  const T* from = matrix.row<T>(range.begin);
  for (int64_t feature = 0; feature < features; feature += Products::kPerUnit, out += pitch) {
    const T* values = from + feature * step;
    fetch_after(values, range.size());
    if (Products::kPerUnit > 1) fetch_after(values + step, range.size());
    for_each_step<kLanes<A>>(range.size(), [&](int64_t at, int64_t count) {
      Vec<A> units = load_widened(values + at, count);
      if constexpr (Products::kPerUnit > 1) {
        units = Products::across(
            units, feature + 1 < features ? load_widened(values + step + at, count) : Vec<A>(0));
      }
      units.store(out + at);
    });
  }
}

// The strip as rows of a left operand.
template <class Products, class T, class A>
__attribute__((flatten)) void pack_left(const Strip<T>& strip, A* out, int64_t pitch) {
  constexpr int64_t kPerUnit = Products::kPerUnit;
  for (const T* vector : strip.vectors) {
    for_each_step<kPerUnit * kLanes<A>>(strip.features, [&](int64_t at, int64_t count) {
      Products::along(vector + at, count).store(out + at / kPerUnit);
    });
    out += pitch;
  }
}

// The strip as rows of a right operand, whose units hold two vectors each.
template <class Products, class T, class A>
__attribute__((flatten)) void pack_right(const Strip<T>& strip, A* out, int64_t pitch) {
  for (int64_t i = 0; i < kLanes<A>; i += 2, out += pitch) {
    const T* even = strip.vectors[i];
    const T* odd = strip.vectors[i + 1];
    for_each_step<kLanes<A>>(strip.features, [&](int64_t at, int64_t count) {
      Products::across(load_widened(even + at, count), load_widened(odd + at, count))
          .store(out + at);
    });
  }
}

// Copies vectors of any strides, and pads each with zeros to whole lanes. A transposed matrix
// fills `out` up to a multiple of kLanes vectors.
template <class T, class A>
__attribute__((flatten)) void widen(const Matrix matrix, Range range, int64_t features, A* out,
                                    int64_t pitch) {
  const int64_t step = matrix.column_stride;
  if (is_column_major(matrix) && range.size() > 2) {
    for (int64_t at = 0; at < features; at += kLanes<A>) {
      const int64_t columns = features - at;
      const auto copy_square = [&](int64_t first, int64_t count) {
        const T* corner = matrix.row<T>(first) + at * step;
        const auto feature = [&](int64_t i) {
          return i < columns ? load_widened(corner + i * step, count) : Vec<A>(0);
        };
        transpose_square(feature, out + (first - range.begin) * pitch + at, pitch);
      };
      int64_t first = range.begin;
      for (; first + kLanes<A> <= range.end; first += kLanes<A>) copy_square(first, kLanes<A>);
      if (first < range.end) copy_square(first, range.end - first);
    }
    return;
  }
  for (int64_t index = range.begin; index < range.end; ++index, out += pitch) {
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

}  // namespace CPU_CAPABILITY
}  // namespace torch_ext::fc_softmax
