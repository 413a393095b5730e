// The passes over class vectors. A team of up to 32 lanes takes one vector.
#include "core/cuda_helpers.h"
#include "fc_softmax/slab_kernels.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

constexpr int kThreads = 256;
constexpr int kStep = 8;  // features per lane and step

template <class A>
struct Values {
  A at[kStep];
};

template <class A, class Body>
__device__ __forceinline__ void with_dtype(ScalarType dtype, const Body& body) {
  if constexpr (std::is_same_v<A, float>) {
    if (dtype == ScalarType::BFloat16) return body(c10::BFloat16{});
    if (dtype == ScalarType::Half) return body(c10::Half{});
  }
  body(A{});
}

// Moves a step's values from or to a row. Features past the end read as zero.
template <bool kStore, class A>
__device__ __forceinline__ void transfer(const Matrix& matrix, int64_t row, int64_t feature,
                                         int64_t features, Values<A>& values) {
  with_dtype<A>(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    T* data = matrix.row<T>(row) + feature * matrix.column_stride;
    if (matrix.column_stride == 1 && feature + kStep <= features &&
        reinterpret_cast<uintptr_t>(data) % sizeof(Pack<T>) == 0) {
#pragma unroll
      for (int done = 0; done < kStep; done += Pack<T>::kSize) {
        auto* stored = reinterpret_cast<Pack<T>*>(data + done);
        Pack<T> pack;
        if constexpr (!kStore) pack = *stored;
#pragma unroll
        for (int i = 0; i < Pack<T>::kSize; ++i) {
          if constexpr (kStore) pack.values[i] = values.at[done + i];
          if constexpr (!kStore) values.at[done + i] = pack.values[i];
        }
        if constexpr (kStore) *stored = pack;
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kStep; ++i) {
      const bool inside = feature + i < features;
      if constexpr (!kStore) values.at[i] = inside ? A(data[i * matrix.column_stride]) : 0;
      if (kStore && inside) data[i * matrix.column_stride] = values.at[i];
    }
  });
}

template <class A>
__device__ __forceinline__ Values<A> load(const Matrix& matrix, int64_t row, int64_t feature,
                                          int64_t features) {
  Values<A> values;
  transfer<false>(matrix, row, feature, features, values);
  return values;
}

struct Team {
  __device__ Team(int size, int64_t count, int64_t features)
      : size(size),
        index((int64_t{blockIdx.x} * kThreads + threadIdx.x) / size),
        begin(int64_t{threadIdx.x} % size * kStep),
        end(index < count ? features : 0) {}  // idle teams still take part in shuffles

  template <class Body>
  __device__ __forceinline__ void each(const Body& body) const {
    for (int64_t feature = begin; feature < end; feature += int64_t{size} * kStep) body(feature);
  }

  template <class A, class Left, class Right>
  __device__ __forceinline__ A dot(const Left& left, const Right& right) const {
    A sum = 0;
    each([&](int64_t feature) {
      const Values<A> a = left(feature);
      const Values<A> b = right(feature);
#pragma unroll
      for (int i = 0; i < kStep; ++i) sum += a.at[i] * b.at[i];
    });
    for (int distance = size / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    }
    return sum;
  }

  int size;
  int64_t index;
  int64_t begin;
  int64_t end;
};

template <class A>
__global__ void __launch_bounds__(kThreads) prepare_classes(PrepareClasses args, int team_size) {
  const Team team(team_size, args.slab.count, args.features);
  const auto vector = [&](int64_t feature) {
    return load<A>(args.weight, args.slab.first + team.index, feature, args.features);
  };
  A scale = 1;
  if (args.inverse_norms != nullptr) {
    scale = inverse_norm(team.dot<A>(vector, vector));
    if (team.begin == 0 && team.index < args.slab.count) {
      static_cast<A*>(args.inverse_norms)[team.index] = scale;
    }
  }
  if (args.copy.data == nullptr) return;
  team.each([&](int64_t feature) {
    Values<A> values = vector(feature);
#pragma unroll
    for (A& value : values.at) value *= scale;
    transfer<true>(args.copy, team.index, feature, args.copy.row_stride, values);
  });
}

// Normalisation drops the radial part of a gradient g: g - u (u . g), for the unit vector u.
template <class A>
__global__ void __launch_bounds__(kThreads) finish_classes(FinishClasses args, int team_size) {
  const Team team(team_size, args.slab.count, args.features);
  const auto raw = [&](int64_t at) { return load<A>(args.raw, team.index, at, args.features); };
  const auto vector = [&](int64_t at) {
    return load<A>(args.vectors, team.index, at, args.features);
  };
  A factor = args.factor != nullptr ? *static_cast<const A*>(args.factor) : 1;
  A radial = 0;
  if (args.inverse_norms != nullptr) {
    radial = team.dot<A>(raw, vector);
    const A inverse = team.end > 0 ? static_cast<const A*>(args.inverse_norms)[team.index] : 0;
    if (args.normalized) factor *= inverse;
    if (!args.normalized) radial = radial * inverse * inverse;
  }
  team.each([&](int64_t feature) {
    Values<A> values = raw(feature);
    const Values<A> along = args.inverse_norms != nullptr ? vector(feature) : Values<A>{};
#pragma unroll
    for (int i = 0; i < kStep; ++i) values.at[i] = factor * (values.at[i] - radial * along.at[i]);
    transfer<true>(args.out, args.slab.first + team.index, feature, args.features, values);
  });
}

template <class Args>
void start_teams(void (*kernel)(Args, int), const Args& args, const CudaContext& context) {
  int team_size = 1;
  while (team_size < kWarpSize && int64_t{team_size} * 2 * kStep < args.features) team_size *= 2;
  start_kernel(kernel, ceil_div(args.slab.count * team_size, kThreads), kThreads, context, args,
               team_size);
}

}  // namespace
}  // namespace fc_softmax

template <>
void cuda_kernel(const fc_softmax::PrepareClasses& args, const CudaContext& context) {
  using namespace fc_softmax;
  const bool is_double = args.weight.dtype == ScalarType::Double;
  start_teams(is_double ? prepare_classes<double> : prepare_classes<float>, args, context);
}

template <>
void cuda_kernel(const fc_softmax::FinishClasses& args, const CudaContext& context) {
  using namespace fc_softmax;
  const bool is_double = args.out.dtype == ScalarType::Double;
  start_teams(is_double ? finish_classes<double> : finish_classes<float>, args, context);
}

}  // namespace torch_ext
