// The passes over a slab's [rows, classes] scores. A thread takes 16 bytes of neighbouring classes
// from a few rows at a time.
#include "core/cuda_helpers.h"
#include "core/store_pack.h"
#include "fc_softmax/cuda/kernels.h"

namespace torch_ext {
namespace fc_softmax {
namespace {

template <class T, class A>
__device__ __forceinline__ A exp_for(A x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 2) return __expf(x);  // still thousands of times finer than T
#endif
  return std::exp(x);
}

// The classes behind one thread's 16 bytes. kPlain: there is no scale, bias, softcap or smoothing.
template <class T, bool kPlain>
struct Classes {
  using A = Accumulator<T>;
  static constexpr int kSize = Pack<T>::kSize;
  using Values = Pack<A, kSize>;

  __device__ Classes(const SlabLogits& args, int64_t begin)
      : begin(begin), count(static_cast<int>(std::min<int64_t>(args.slab.count - begin, +kSize))) {
    if constexpr (!kPlain) {
      scale = load(args.class_scale, 1);
      bias = load(args.bias, 0);
      weight = load(args.class_weight, 1);
      cap = A(args.formula.softcap);
#pragma unroll
      for (A& value : scale.values) value *= A(args.scale);
    }
  }

  __device__ Values load(const void* array, A absent) const {
    if (array != nullptr) return static_cast<const Values*>(array)[begin / kSize];
    Values values;
#pragma unroll
    for (A& value : values.values) value = absent;
    return values;
  }

  __device__ Pack<T>* in(const Matrix& scores, int64_t row) const {
    return reinterpret_cast<Pack<T>*>(static_cast<T*>(scores.data) + row * scores.row_stride +
                                      begin);
  }

  __device__ Values logits(const Pack<T>& dots) const {
    Values result;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      result.values[i] = dots.values[i];
      if constexpr (!kPlain) result.values[i] = result.values[i] * scale.values[i] + bias.values[i];
    }
    if (!kPlain && cap != 0) {
      const A inverse = 1 / cap;
#pragma unroll
      for (A& value : result.values) value = cap * std::tanh(value * inverse);
    }
    return result;
  }

  // Overwrites the target's value, and those past the slab's end.
  __device__ void exclude(Values& values, int64_t target, A filler) const {
    const auto place = static_cast<uint64_t>(target - begin);
    if (place >= kSize && count == kSize) return;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i >= count || place == uint64_t(i)) values.values[i] = filler;
    }
  }

  // Adds these classes to the smoothing's sums, and makes those relative to `max`.
  __device__ void add_gaps(RowStats<A>& stats, const Values& logits, int64_t target, A max) const {
    Values weights;
    Values gaps;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      weights.values[i] = weight.values[i] * kWeightScale<A>;
      gaps.values[i] = weights.values[i] * (max - logits.values[i]);
    }
    exclude(weights, target, 0);
    exclude(gaps, target, 0);
    A gap_sum = 0;
    A weight_sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      gap_sum += gaps.values[i];
      weight_sum += weights.values[i];
    }
    stats.gap_sum = stats.gap_sum_at_max(max) + gap_sum;
    stats.weight_sum += weight_sum;
  }

  __device__ void store(const Matrix& scores, int64_t row, const Values& values) const {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < kSize; ++i) pack.values[i] = values.values[i];
    store_pack(in(scores, row)->values, pack);
  }

  int64_t begin;
  int count;
  A cap = 0;
  Values scale{};
  Values bias{};
  Values weight{};
};

template <class A>
__device__ RowStats<A> merge_across_warp(RowStats<A> stats) {
  const A max = warp_reduce(stats.max, [](A a, A b) { return a > b ? a : b; });
  return {max, warp_sum(stats.exp_sum * std::exp(stats.max - max)),
          warp_sum(stats.gap_sum_at_max(max)), warp_sum(stats.weight_sum)};
}

// A thread block takes kStatsRows whole rows. Each thread runs an online softmax over its classes,
// so the scores are read once. The threads' RowStats are merged by warp, and then across warps.
template <class T, bool kPlain>
__global__ void __launch_bounds__(kStatsThreads) slab_stats(SlabStats args) {
  using Some = Classes<T, kPlain>;
  using A = typename Some::A;
  int64_t rows[kStatsRows];
  int64_t targets[kStatsRows];
  RowStats<A> stats[kStatsRows];
  const int64_t first_row = int64_t{blockIdx.x} * kStatsRows;
#pragma unroll
  for (int r = 0; r < kStatsRows; ++r) {
    rows[r] = std::min(first_row + r, args.rows - 1);
    targets[r] = args.columns[rows[r]] - args.slab.first;
  }

  for (int64_t begin = int64_t{threadIdx.x} * Some::kSize; begin < args.slab.count;
       begin += int64_t{kStatsThreads} * Some::kSize) {
    const Some classes(args, begin);
    Pack<T> dots[kStatsRows];
#pragma unroll
    for (int r = 0; r < kStatsRows; ++r) dots[r] = *classes.in(args.scores, rows[r]);
#pragma unroll
    for (int r = 0; r < kStatsRows; ++r) {
      auto logits = classes.logits(dots[r]);
      if (!kPlain && args.store_logits) classes.store(args.scores, rows[r], logits);
      classes.exclude(logits, targets[r], kMasked<A>);
      A max = stats[r].max;
#pragma unroll
      for (const A logit : logits.values) max = std::fmax(max, logit);
      if (!kPlain && args.formula.label_smoothing != 0) {
        classes.add_gaps(stats[r], logits, targets[r], max);
      }
      A sum = 0;
#pragma unroll
      for (const A logit : logits.values) sum += exp_for<T>(logit - max);
      stats[r].exp_sum = stats[r].exp_sum * exp_for<T>(stats[r].max - max) + sum;
      stats[r].max = max;
    }
  }

  constexpr int kWarps = kStatsThreads / kWarpSize;
  // Each warp's max, exp_sum, gap_sum and weight_sum for each row. Warp r then merges row r.
  constexpr int kFields = 4;
  __shared__ A by_warp[kStatsRows][kWarps][kFields];
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int r = 0; r < kStatsRows; ++r) {
    const RowStats<A> merged = merge_across_warp(stats[r]);
    if (lane < kFields) {
      by_warp[r][warp][lane] = lane == 0   ? merged.max
                               : lane == 1 ? merged.exp_sum
                               : lane == 2 ? merged.gap_sum
                                           : merged.weight_sum;
    }
  }
  __syncthreads();
  if (warp >= kStatsRows || first_row + warp >= args.rows) return;
  const A* part = by_warp[warp][lane % kWarps];
  const RowStats<A> merged = merge_across_warp(
      lane < kWarps ? RowStats<A>{part[0], part[1], part[2], part[3]} : RowStats<A>{});
  if (lane == 0) static_cast<RowStats<A>*>(args.stats)[first_row + warp].merge(merged);
}

// The grid's x runs along the classes, and its y along the rows.
template <class T, bool kPlain>
__global__ void __launch_bounds__(kGradThreads) slab_grad(SlabGrad args) {
  using Some = Classes<T, kPlain>;
  using A = typename Some::A;
  const int64_t begin = (int64_t{blockIdx.x} * kGradThreads + threadIdx.x) * Some::kSize;
  if (begin >= args.slab.count) return;
  const Some classes(args, begin);
  for (int64_t first_row = int64_t{blockIdx.y} * kGradRows; first_row < args.rows;
       first_row += int64_t{gridDim.y} * kGradRows) {
    Pack<T> dots[kGradRows];
    RowGrad<A> grads[kGradRows];
    int64_t targets[kGradRows];
#pragma unroll
    for (int r = 0; r < kGradRows; ++r) {
      const int64_t row = std::min(first_row + r, args.rows - 1);
      dots[r] = *classes.in(args.scores, row);
      grads[r] = static_cast<const RowGrad<A>*>(args.row_grads)[row];
      targets[r] = args.columns[row] - args.slab.first;
    }
#pragma unroll
    for (int r = 0; r < kGradRows; ++r) {
      const RowGrad<A>& grad = grads[r];
      auto values = classes.logits(dots[r]);
#pragma unroll
      for (int i = 0; i < Some::kSize; ++i) {
        const A logit = values.values[i];
        A value = grad.softmax * exp_for<T>(logit - grad.max);
        if constexpr (!kPlain) {
          value = (value - grad.smoothing * classes.weight.values[i]) * classes.scale.values[i];
          if (classes.cap != 0) value *= softcap_slope(logit, classes.cap);
        }
        values.values[i] = value;
      }
      classes.exclude(values, targets[r], 0);
      if (first_row + r < args.rows) classes.store(args.out, first_row + r, values);
    }
  }
}

bool is_plain(const SlabLogits& args) {
  const Formula& formula = args.formula;
  return args.bias == nullptr && formula.cosine_scale == 0 && formula.softcap == 0 &&
         formula.label_smoothing == 0;
}

}  // namespace
}  // namespace fc_softmax

template <>
void cuda_kernel(const fc_softmax::SlabStats& args, const CudaContext& context) {
  using namespace fc_softmax;
  dispatch_floating(args.scores.dtype, [&]<class T>(T) {
    start_kernel(is_plain(args) ? slab_stats<T, true> : slab_stats<T, false>,
                 ceil_div(args.rows, kStatsRows), kStatsThreads, context, args);
  });
}

template <>
void cuda_kernel(const fc_softmax::SlabGrad& args, const CudaContext& context) {
  using namespace fc_softmax;
  dispatch_floating(args.scores.dtype, [&]<class T>(T) {
    const int64_t across = ceil_div(args.slab.count, kGradThreads * Pack<T>::kSize);
    const int64_t down =
        std::min(ceil_div(args.rows, kGradRows),
                 ceil_div(int64_t{context.multiprocessors} * kGradBlocksPerSm, across));
    start_kernel(is_plain(args) ? slab_grad<T, true> : slab_grad<T, false>, dim3(across, down),
                 kGradThreads, context, args);
  });
}

}  // namespace torch_ext
