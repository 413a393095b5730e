// The passes over a slab's [classes, features] vectors. A group of up to 32 lanes takes one vector.
#include "core/cuda_helpers.h"
#include "core/store_pack.h"
#include "fc_softmax/cuda/kernels.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

constexpr int kStep = kFeatureStep;  // features per lane and step

template <class A>
struct Values {
  A at[kStep];
};

template <class A, class T>
__device__ __forceinline__ Values<A> load_dense(const Matrix& matrix, int64_t row, int feature) {
  const auto* packs = reinterpret_cast<const Pack<T>*>(matrix.row<T>(row) + feature);
  Values<A> values;
#pragma unroll
  for (int done = 0; done < kStep; done += Pack<T>::kSize) {
    const Pack<T> pack = packs[done / Pack<T>::kSize];
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) values.at[done + i] = pack.values[i];
  }
  return values;
}

template <class T, class A>
__device__ __forceinline__ void store_dense(const Matrix& matrix, int64_t row, int feature,
                                            const Values<A>& values) {
#pragma unroll
  for (int done = 0; done < kStep; done += Pack<T>::kSize) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) pack.values[i] = values.at[done + i];
    store_pack(matrix.row<T>(row) + feature + done, pack);
  }
}

// Into one of our own outputs, which are dense.
template <class A>
__device__ __forceinline__ void store(const Matrix& matrix, int64_t row, int feature,
                                      int64_t features, const Values<A>& values) {
  if (features % kStep != 0) {
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      if (feature + i < features) matrix.store(row, feature + i, values.at[i]);
    }
  } else if (std::is_same_v<A, double> || matrix.dtype == ScalarType::Float) {
    store_dense<A>(matrix, row, feature, values);
  } else if constexpr (std::is_same_v<A, float>) {
    if (matrix.dtype == ScalarType::Half)
      return store_dense<c10::Half>(matrix, row, feature, values);
    store_dense<c10::BFloat16>(matrix, row, feature, values);
  }
}

// Adds what one of our own outputs holds, in the accumulator's dtype.
template <class A>
__device__ __forceinline__ void add_stored(const Matrix& matrix, int64_t row, int feature,
                                           int64_t features, Values<A>& values) {
  if (features % kStep != 0) {
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      if (feature + i < features) values.at[i] += matrix.row<A>(row)[feature + i];
    }
    return;
  }
  const Values<A> stored = load_dense<A, A>(matrix, row, feature);
#pragma unroll
  for (int i = 0; i < kStep; ++i) values.at[i] += stored.at[i];
}

// The lanes that share vector `index`. This one takes kStep features at `begin`, then every size *
// kStep, up to `end`.
struct LaneGroup {
  __device__ LaneGroup(int size_bits, int64_t count, int64_t features)
      : size(1 << size_bits),
        index((int64_t{blockIdx.x} * kClassThreads + threadIdx.x) >> size_bits),
        begin(static_cast<int>(threadIdx.x & (size - 1)) * kStep),
        end(index < count ? static_cast<int>(features) : 0) {}  // idle groups still shuffle

  // With `values` = load(feature): sums measure(values) over the vector, then calls
  // finish(sum) and, for each step, write(feature, values).
  template <class A, class Load, class Measure, class Finish, class Write>
  __device__ __forceinline__ void reduce_then_write(const Load& load, const Measure& measure,
                                                    const Finish& finish,
                                                    const Write& write) const {
    const int stride = size * kStep;
    const int rest = begin + kHeldSteps * stride;
    decltype(load(0)) held[kHeldSteps] = {};
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (begin + step * stride < end) held[step] = load(begin + step * stride);
    }
    A sum = 0;
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) sum += measure(held[step]);
    for (int feature = rest; feature < end; feature += stride) sum += measure(load(feature));
    for (int distance = size / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    if (end == 0) return;
    finish(sum);
#pragma unroll
    for (int step = 0; step < kHeldSteps; ++step) {
      if (begin + step * stride < end) write(begin + step * stride, held[step]);
    }
    for (int feature = rest; feature < end; feature += stride) write(feature, load(feature));
  }

  int size;
  int64_t index;
  int begin;
  int end;
};

template <class A>
__device__ __forceinline__ A dot(const Values<A>& a, const Values<A>& b) {
  A sum = 0;
#pragma unroll
  for (int i = 0; i < kStep; ++i) sum += a.at[i] * b.at[i];
  return sum;
}

// With kDense the weight is aligned and of type T. Otherwise T is only the accumulator.
template <class T, bool kDense>
__global__ void __launch_bounds__(kClassThreads)
    prepare_classes(PrepareClasses args, int group_bits) {
  using A = Accumulator<T>;
  const LaneGroup group(group_bits, args.slab.count, std::max<int64_t>(args.features, 1));
  const int64_t row = args.slab.first + group.index;
  const auto load = [&](int feature) {
    Values<A> values;
    if constexpr (kDense) {
      values = load_dense<A, T>(args.weight, row, feature);
    } else {
#pragma unroll
      for (int i = 0; i < kStep; ++i) {
        values.at[i] = feature + i < args.features ? args.weight.load<A>(row, feature + i) : 0;
      }
    }
    return values;
  };
  A scale = 1;
  const auto write = [&](int feature, Values<A> values) {
    if (args.copy.data == nullptr) return;
#pragma unroll
    for (int i = 0; i < kStep; ++i) values.at[i] *= scale;
    store(args.copy, group.index, feature, args.copy.row_stride, values);
  };
  if (args.inverse_norms == nullptr) {
#pragma unroll 2
    for (int at = group.begin; at < group.end; at += group.size * kStep) write(at, load(at));
    return;
  }
  const auto finish = [&](A square_sum) {
    const A inverse = inverse_norm(square_sum);
    if (group.begin == 0) static_cast<A*>(args.inverse_norms)[group.index] = inverse;
    if (args.normalizes) scale = inverse;
  };
  group.reduce_then_write<A>(
      load, [](const Values<A>& values) { return dot(values, values); }, finish, write);
}

// Normalisation drops the radial part of a gradient g: g - u (u . g), for the unit vector u.
template <class Raw, class T>
__global__ void __launch_bounds__(kClassThreads)
    finish_classes(FinishClasses args, int group_bits) {
  using A = Accumulator<T>;
  struct Both {
    Values<A> raw;
    Values<A> vector;
  };
  const LaneGroup group(group_bits, args.slab.count, args.features);
  const bool cosine = args.inverse_norms != nullptr;
  const A inverse =
      cosine && group.end > 0 ? static_cast<const A*>(args.inverse_norms)[group.index] : 1;
  A factor = args.factor != nullptr ? *static_cast<const A*>(args.factor) : 1;
  if (args.normalized) factor *= inverse;
  const bool projects = cosine && !is_clamped(inverse);
  A radial = 0;
  group.reduce_then_write<A>(
      [&](int feature) {
        return Both{load_dense<A, Raw>(args.raw, group.index, feature),
                    load_dense<A, T>(args.vectors, group.index, feature)};
      },
      [](const Both& both) { return dot(both.raw, both.vector); },
      [&](A sum) { radial = args.normalized ? sum : sum * inverse * inverse; },
      [&](int feature, Both both) {
#pragma unroll
        for (int i = 0; i < kStep; ++i) {
          both.raw.at[i] = factor * (both.raw.at[i] - (projects ? radial * both.vector.at[i] : 0));
        }
        const int64_t row = args.slab.first + group.index;
        if (args.accumulates) add_stored(args.out, row, feature, args.features, both.raw);
        store(args.out, row, feature, args.features, both.raw);
      });
}

template <class Args>
void start_groups(void (*kernel)(Args, int), const Args& args, const CudaContext& context) {
  int bits = 0;
  while ((1 << bits) < kWarpSize && (kHeldSteps * kStep << bits) < args.features) ++bits;
  start_kernel(kernel, ceil_div(args.slab.count << bits, kClassThreads), kClassThreads, context,
               args, bits);
}

}  // namespace
}  // namespace fc_softmax

template <>
void cuda_kernel(const fc_softmax::PrepareClasses& args, const CudaContext& context) {
  using namespace fc_softmax;
  const Matrix& weight = args.weight;
  const bool dense = weight.column_stride == 1 && weight.row_stride % kStep == 0 &&
                     args.features > 0 && args.features % kStep == 0 &&
                     reinterpret_cast<uintptr_t>(weight.data) % 16 == 0;
  dispatch_floating(weight.dtype, [&]<class T>(T) {
    start_groups(dense ? prepare_classes<T, true> : prepare_classes<Accumulator<T>, false>, args,
                 context);
  });
}

template <>
void cuda_kernel(const fc_softmax::FinishClasses& args, const CudaContext& context) {
  using namespace fc_softmax;
  dispatch_floating(args.vectors.dtype, [&]<class T>(T) {
    const bool narrow = args.raw.dtype == args.vectors.dtype;
    start_groups(narrow ? finish_classes<T, T> : finish_classes<Accumulator<T>, T>, args, context);
  });
}

}  // namespace torch_ext
