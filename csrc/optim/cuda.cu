// A team of up to a warp's lanes takes each of the gradient's entries. The team of a run's first
// entry sums the run, in order, and updates its row; the others idle.
#include <bit>

#include "core/cuda_helpers.h"
#include "core/store_pack.h"
#include "optim/math.h"

namespace torch_ext {
namespace optim {
namespace {

constexpr int kThreads = 256;

template <int kCount, class T>
__device__ __forceinline__ Pack<T, kCount> load_pack(const T* from) {
  return *reinterpret_cast<const Pack<T, kCount>*>(from);
}

// Adds kCount columns of the entries [first, last) to `sums`.
template <class T, class A, int kCount>
__device__ __forceinline__ void add_entries(const Gradient& grad, int64_t first, int64_t last,
                                            int64_t column, A (&sums)[kCount]) {
  const int64_t offset = grad.values.offset(column);
  for (int64_t entry = first; entry < last; ++entry) {
    const auto pack = load_pack<kCount>(grad.row<T>(entry) + offset);
#pragma unroll
    for (int k = 0; k < kCount; ++k) sums[k] += static_cast<A>(pack.values[k]);
  }
}

// One lane's share of a row: kCount columns at a time, from `first_column` on.
template <class T, int kCount>
struct RowShare {
  using A = Accumulator<T>;
  const StepRowsArgs& args;
  int64_t first, last;  // the run's entries
  int64_t id;
  int first_column, column_step;

  __device__ __forceinline__ T* place(int array, int64_t column) const {
    return args.arrays[array].row<T>(id) + args.arrays[array].offset(column);
  }

  __device__ __forceinline__ void sum_gradient(int64_t column, A (&sums)[kCount]) const {
    add_entries<T>(args.grad, first, last, column, sums);
  }

  __device__ __forceinline__ A squares(const RowwiseAdagrad<A>& rule) const {
    A total = 0;
    for (int64_t column = first_column; column < args.columns; column += column_step) {
      const auto parameter = load_pack<kCount>(place(0, column));
      A grad[kCount] = {};
      sum_gradient(column, grad);
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        total += rule.square(grad[k], static_cast<A>(parameter.values[k]));
      }
    }
    return total;
  }

  template <class Update>
  __device__ __forceinline__ void update(const Update& rule) const {
    constexpr int kArrays = Update::kArrays;
    for (int64_t column = first_column; column < args.columns; column += column_step) {
      Pack<T, kCount> packs[kArrays];
#pragma unroll
      for (int array = 0; array < kArrays; ++array) {
        packs[array] = load_pack<kCount>(place(array, column));
      }
      A grad[kCount] = {};
      sum_gradient(column, grad);
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        A values[kArrays];
#pragma unroll
        for (int array = 0; array < kArrays; ++array) values[array] = packs[array].values[k];
        rule.update(grad[k], values);
#pragma unroll
        for (int array = 0; array < kArrays; ++array) packs[array].values[k] = values[array];
      }
#pragma unroll
      for (int array = 0; array < kArrays; ++array) {
        if constexpr (kCount == 1) {
          *place(array, column) = packs[array].values[0];
        } else {
          store_pack(place(array, column), packs[array]);
        }
      }
    }
  }
};

template <class T, int kCount, class Update>
__global__ void __launch_bounds__(kThreads)
    step_rows_kernel(const __grid_constant__ StepRowsArgs args, Update rule, int team_size) {
  using A = Accumulator<T>;
  const Gradient& grad = args.grad;
  const int teams = kThreads / team_size;
  const int lane = threadIdx.x % team_size;
  // A block's threads all loop equally often, because its warps shuffle as a whole.
  for (int64_t base = int64_t{blockIdx.x} * teams; base < grad.entries;
       base += int64_t{gridDim.x} * teams) {
    const int64_t first = base + threadIdx.x / team_size;
    const bool active = first < grad.entries && grad.starts_run(first);
    const RowShare<T, kCount> share{args,
                                    first,
                                    active ? grad.end_of_run(first) : first,
                                    active ? grad.id(first) : 0,
                                    lane * kCount,
                                    team_size * kCount};
    if constexpr (kIsRowwise<Update>) {
      A* stored = args.row_sums.row<A>(share.id);
      A sum = active ? share.squares(rule) / static_cast<A>(args.columns) : 0;
      if (active && lane == 0) sum += *stored;
      for (int distance = team_size / 2; distance > 0; distance /= 2) {
        sum += __shfl_xor_sync(kAllLanes, sum, distance);
      }
      if (active && lane == 0) *stored = sum;
      if (active) share.update(rule.for_row(sum));
    } else if (active) {
      share.update(rule);
    }
  }
}

// A warp takes each entry.
template <int kCount>
__global__ void __launch_bounds__(kThreads) row_norms_kernel(RowNormsArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarpSize;
  if (first >= args.grad.entries) return;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t last = args.grad.starts_run(first) ? args.grad.end_of_run(first) : first;
  float squares = 0;
  for (int64_t column = lane * kCount; column < args.columns; column += kWarpSize * kCount) {
    float sums[kCount] = {};
    add_entries<float>(args.grad, first, last, column, sums);
#pragma unroll
    for (const float sum : sums) squares += sum * sum;
  }
  squares = warp_sum(squares);
  if (lane == 0) args.norms[first] = std::sqrt(squares);
}

template <class T>
bool is_aligned(const Rows& rows) {
  return reinterpret_cast<uintptr_t>(rows.data) % sizeof(Pack<T>) == 0 &&
         rows.stride % Pack<T>::kSize == 0;
}

template <class T>
bool moves_in_packs(const StepRowsArgs& args) {
  return args.has_adjacent_columns() && args.columns % Pack<T>::kSize == 0 &&
         is_aligned<T>(args.grad.values) && std::ranges::all_of(args.arrays, is_aligned<T>);
}

template <class T, int kCount, class Update>
void start_step(const StepRowsArgs& args, const Update& rule, const CudaContext& context) {
  const int team_size =
      std::bit_ceil<unsigned>(std::min<int64_t>(args.columns / kCount, kWarpSize));
  start_kernel(step_rows_kernel<T, kCount, Update>,
               grid_size(args.grad.entries, kThreads / team_size, context), kThreads, context, args,
               rule, team_size);
}

}  // namespace
}  // namespace optim

template <>
void cuda_kernel(const optim::StepRowsArgs& args, const CudaContext& context) {
  optim::dispatch_rule(args, [&]<class T, class Update>(T, const Update& rule) {
    if (optim::moves_in_packs<T>(args)) {
      optim::start_step<T, Pack<T>::kSize>(args, rule, context);
    } else {
      optim::start_step<T, 1>(args, rule, context);
    }
  });
}

template <>
void cuda_kernel(const optim::RowNormsArgs& args, const CudaContext& context) {
  using namespace optim;
  constexpr int kCount = Pack<float>::kSize;
  const bool in_packs = args.columns % kCount == 0 && is_aligned<float>(args.grad.values);
  start_kernel(in_packs ? row_norms_kernel<kCount> : row_norms_kernel<1>,
               ceil_div(args.grad.entries, kThreads / kWarpSize), kThreads, context, args);
}

}  // namespace torch_ext
