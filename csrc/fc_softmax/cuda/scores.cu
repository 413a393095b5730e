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

// The options that a kernel serves. Each level includes those before it, and takes more registers.
enum class Level : uint8_t {
  Plain,
  Common,  // a scale, a bias, a softcap and label smoothing
  All,     // the sampling correction, entropy, and masks under a softcap
};

// The classes behind one thread's 16 bytes.
template <class T, Level kLevel>
struct Classes {
  using A = Accumulator<T>;
  static constexpr bool kPlain = kLevel == Level::Plain;
  static constexpr bool kAll = kLevel == Level::All;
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
    if constexpr (kAll) {
      correction = load(args.correction, 1);
      has_masks = args.has_masks;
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
      for (int i = 0; i < kSize; ++i) {
        if (kAll && has_masks && A(dots.values[i]) == kMasked<A>) continue;
        result.values[i] = cap * std::tanh(result.values[i] * inverse);
      }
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

  // Adds these classes' exponentials to exp_sum and entropy_sum, which then start from `max`.
  __device__ void add_exponentials(RowStats<A>& stats, const Values& logits, A max) const {
    A exp_sum = 0;
    A entropy_sum = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      A exponential = exp_for<T>(logits.values[i] - max);
      if constexpr (kAll) {
        exponential *= correction.values[i];
        if (exponential != 0) entropy_sum += exponential * (max - logits.values[i]);
      }
      exp_sum += exponential;
    }
    if constexpr (kAll) stats.entropy_sum = stats.entropy_sum_at_max(max) + entropy_sum;
    stats.exp_sum = stats.exp_sum * exp_for<T>(stats.max - max) + exp_sum;
    stats.max = max;
  }

  // The gradient by the score of class i; see RowGrad.
  __device__ A grad_score(const RowGrad<A>& grad, A logit, int i) const {
    A exponential = exp_for<T>(logit - grad.max);
    A factor = grad.softmax;
    if constexpr (kAll) {
      if (exponential != 0) factor += grad.entropy * (grad.max - logit);
      exponential *= correction.values[i];
    }
    A value = factor * exponential;
    if constexpr (!kPlain) {
      value = (value - grad.smoothing * weight.values[i]) * scale.values[i];
      if (cap != 0 && !(kAll && logit == kMasked<A>)) value *= softcap_slope(logit, cap);
    }
    return value;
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
  Values correction{};
  bool has_masks = false;
};

template <bool kEntropy, class A>
__device__ RowStats<A> merge_across_warp(RowStats<A> stats) {
  const A max = warp_reduce(stats.max, [](A a, A b) { return a > b ? a : b; });
  return {max, warp_sum(stats.exp_sum * std::exp(stats.max - max)),
          warp_sum(stats.gap_sum_at_max(max)), warp_sum(stats.weight_sum),
          kEntropy ? warp_sum(stats.entropy_sum_at_max(max)) : 0};
}

// A thread block takes kStatsRows whole rows. Each thread runs an online softmax over its classes,
// so the scores are read once. The threads' RowStats are merged by warp, and then across warps.
template <class T, Level kLevel>
__global__ void __launch_bounds__(kStatsThreads) slab_stats(SlabStats args) {
  using Some = Classes<T, kLevel>;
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
       begin += int64_t{blockDim.x} * Some::kSize) {
    const Some classes(args, begin);
    Pack<T> dots[kStatsRows];
#pragma unroll
    for (int r = 0; r < kStatsRows; ++r) dots[r] = *classes.in(args.scores, rows[r]);
#pragma unroll
    for (int r = 0; r < kStatsRows; ++r) {
      auto logits = classes.logits(dots[r]);
      if (!Some::kPlain && args.store_logits) classes.store(args.scores, rows[r], logits);
      classes.exclude(logits, targets[r], kMasked<A>);
      A max = stats[r].max;
#pragma unroll
      for (const A logit : logits.values) max = std::fmax(max, logit);
      if (!Some::kPlain && args.formula.label_smoothing != 0) {
        classes.add_gaps(stats[r], logits, targets[r], max);
      }
      classes.add_exponentials(stats[r], logits, max);
    }
  }

  constexpr int kWarps = kStatsThreads / kWarpSize;
  // The first fields of each warp's RowStats for each row. Warp r then merges row r.
  constexpr int kFields = Some::kAll ? 5 : 4;
  __shared__ A by_warp[kStatsRows][kWarps][kFields];
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
#pragma unroll
  for (int r = 0; r < kStatsRows; ++r) {
    const RowStats<A> merged = merge_across_warp<Some::kAll>(stats[r]);
    if (lane < kFields) {
      by_warp[r][warp][lane] = lane == 0   ? merged.max
                               : lane == 1 ? merged.exp_sum
                               : lane == 2 ? merged.gap_sum
                               : lane == 3 ? merged.weight_sum
                                           : merged.entropy_sum;
    }
  }
  __syncthreads();
  if (warp >= kStatsRows || first_row + warp >= args.rows) return;
  const bool has_part = lane < blockDim.x / kWarpSize;
  const A* part = by_warp[warp][has_part ? lane : 0];
  const RowStats<A> own{part[0], part[1], part[2], part[3], Some::kAll ? part[kFields - 1] : 0};
  const RowStats<A> merged = merge_across_warp<Some::kAll>(has_part ? own : RowStats<A>{});
  if (lane == 0) static_cast<RowStats<A>*>(args.stats)[first_row + warp].merge(merged);
}

// Every thread gets the result.
template <class Combine>
__device__ float block_reduce(float value, float neutral, Combine combine) {
  __shared__ float by_warp[kStatsThreads / kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, combine);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) by_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? by_warp[lane] : neutral, combine);
}

__device__ float block_max(float value) {
  return block_reduce(value, kLowest<float>, [](float a, float b) { return std::fmax(a, b); });
}

// One thread's share of a row whose scores become exponentials, in place.
template <Level kLevel>
struct RowExponentials {
  using T = c10::BFloat16;
  using Some = Classes<T, kLevel>;

  // The pack at `begin`, or zeros past the row's end.
  __device__ Pack<T> load(int64_t begin) const {
    if (begin >= args.slab.count) return {};
    return *reinterpret_cast<const Pack<T>*>(args.scores.row<T>(blockIdx.x) + begin);
  }

  // Their logits, and the largest of them.
  __device__ float mask(const Some& classes, const Pack<T>& dots,
                        typename Some::Values& logits) const {
    logits = classes.logits(dots);
    classes.exclude(logits, target, kMasked<float>);
    float largest = kLowest<float>;
#pragma unroll
    for (const float logit : logits.values) largest = std::fmax(largest, logit);
    return largest;
  }

  __device__ void raise_max(int64_t begin, int64_t end) {
    typename Some::Values logits;
    for (; begin < end; begin += step) {
      max = std::fmax(max, mask(Some(args, begin), load(begin), logits));
    }
  }

  // Goes on until a logit is too far above the reference, and returns where it has stopped.
  __device__ int64_t convert(int64_t begin) {
    for (Pack<T> next = load(begin); begin < args.slab.count; begin += step) {
      const Pack<T> dots = next;
      next = load(begin + step);
      const Some classes(args, begin);
      typename Some::Values values;
      max = std::fmax(max, mask(classes, dots, values));
      if (max > reference + kMaxReferenceError) break;
#pragma unroll
      for (int i = 0; i < Some::kSize; ++i) {
        values.values[i] = exp_for<T>(values.values[i] - reference);
        sum += values.values[i];
        if constexpr (!Some::kPlain) values.values[i] *= classes.scale.values[i];
      }
      classes.store(args.scores, blockIdx.x, values);
    }
    return begin;
  }

  // For the exponentials that have been stored, from `begin` to `end`.
  __device__ void move_reference(float moved, int64_t begin, int64_t end) {
    const float decay = std::exp(reference - moved);
    reference = moved;
    sum *= decay;
    for (; begin < end; begin += step) {
      const Pack<T> stored = load(begin);
      typename Some::Values values;
#pragma unroll
      for (int i = 0; i < Some::kSize; ++i) values.values[i] = float(stored.values[i]) * decay;
      Some(args, begin).store(args.scores, blockIdx.x, values);
    }
  }

  const SlabLogits& args;
  int64_t target;
  int64_t step;
  float max = kLowest<float>;
  float reference = 0;
  float sum = 0;
};

// A thread block takes one row, and reads it once. The reference is the largest of the first
// logits. Rarely a later one lies too far above that, and then the row takes a second pass.
template <Level kLevel>
__global__ void __launch_bounds__(kStatsThreads)
    slab_exponentials(const __grid_constant__ SlabExponentials args) {
  constexpr int64_t kSize = Pack<c10::BFloat16>::kSize;
  const int64_t first = threadIdx.x * kSize;
  const int64_t count = args.slab.count;
  RowExponentials<kLevel> row{args, args.columns[blockIdx.x] - args.slab.first, blockDim.x * kSize};
  row.raise_max(first, std::min(row.step, count));
  row.reference = block_max(row.max);
  const int64_t stop = row.convert(first);
  if (__syncthreads_or(stop < count)) {
    row.raise_max(stop, count);
    row.move_reference(block_max(row.max), first, stop);
    row.convert(stop);
  }
  const float max = block_max(row.max);
  const float sum = block_reduce(row.sum, 0, [](float a, float b) { return a + b; });
  if (threadIdx.x != 0) return;
  args.stats[blockIdx.x].merge({max, sum * std::exp(row.reference - max)});
  args.row_scales[blockIdx.x] = {row.reference, 1};
}

// A thread block takes one row. Integers add up to the same in any order.
template <class A>
__global__ void __launch_bounds__(kCountThreads) slab_count(SlabCount args) {
  using Some = Classes<A, Level::All>;
  const int64_t row = blockIdx.x;
  const int64_t target = args.columns[row] - args.slab.first;
  const A threshold = static_cast<const A*>(args.thresholds)[row];
  unsigned long long count = 0;  // the type that atomicAdd takes
  for (int64_t begin = int64_t{threadIdx.x} * Some::kSize; begin < args.slab.count;
       begin += int64_t{blockDim.x} * Some::kSize) {
    const Some classes(args, begin);
    auto logits = classes.logits(*classes.in(args.scores, row));
    classes.exclude(logits, target, kMasked<A>);
#pragma unroll
    for (const A logit : logits.values) count += logit > threshold ? 1 : 0;
  }
  count = warp_sum(count);
  if (threadIdx.x % kWarpSize == 0) {
    atomicAdd(reinterpret_cast<decltype(count)*>(args.counts + row), count);
  }
}

// The grid's x runs along the classes, and its y along the rows.
template <class T, Level kLevel>
__global__ void __launch_bounds__(kGradThreads) slab_grad(SlabGrad args) {
  using Some = Classes<T, kLevel>;
  using A = typename Some::A;
  const int64_t begin = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * Some::kSize;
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
      auto values = classes.logits(dots[r]);
#pragma unroll
      for (int i = 0; i < Some::kSize; ++i) {
        values.values[i] = classes.grad_score(grads[r], values.values[i], i);
      }
      classes.exclude(values, targets[r], 0);
      if (first_row + r < args.rows) classes.store(args.out, first_row + r, values);
    }
  }
}

// A narrow slab gets no more warps than have classes to take.
template <class T>
int threads_for(const Slab& slab, int most) {
  return static_cast<int>(
      std::min<int64_t>(round_up(ceil_div(slab.count, Pack<T>::kSize), kWarpSize), most));
}

Level lowest_level(const SlabLogits& args) {
  const Formula& formula = args.formula;
  if (args.correction != nullptr || formula.entropy || (args.has_masks && formula.softcap != 0)) {
    return Level::All;
  }
  const bool is_plain = args.bias == nullptr && args.scale == 1 && args.class_scale == nullptr &&
                        formula.softcap == 0 && formula.label_smoothing == 0;
  return is_plain ? Level::Plain : Level::Common;
}

// Calls body(T{}, level) with the scores' type, and the lowest Level that serves the arguments.
template <class Body>
void dispatch_scores(const SlabLogits& args, const Body& body) {
  const Level level = lowest_level(args);
  dispatch_floating(args.scores.dtype, [&](auto type) {
    if (level == Level::All) {
      body(type, std::integral_constant<Level, Level::All>{});
    } else if (level == Level::Common) {
      body(type, std::integral_constant<Level, Level::Common>{});
    } else {
      body(type, std::integral_constant<Level, Level::Plain>{});
    }
  });
}

}  // namespace
}  // namespace fc_softmax

template <>
void cuda_kernel(const fc_softmax::SlabStats& args, const CudaContext& context) {
  using namespace fc_softmax;
  dispatch_scores(args, [&]<class T, class Chosen>(T, Chosen) {
    const int threads = std::max(threads_for<T>(args.slab, kStatsThreads), kStatsRows * kWarpSize);
    start_kernel(slab_stats<T, Chosen::value>, ceil_div(args.rows, kStatsRows), threads, context,
                 args);
  });
}

template <>
void cuda_kernel(const fc_softmax::SlabExponentials& args, const CudaContext& context) {
  using namespace fc_softmax;
  const bool is_plain = lowest_level(args) == Level::Plain;
  start_kernel(is_plain ? slab_exponentials<Level::Plain> : slab_exponentials<Level::Common>,
               args.rows, threads_for<c10::BFloat16>(args.slab, kStatsThreads), context, args);
}

template <>
void cuda_kernel(const fc_softmax::SlabCount& args, const CudaContext& context) {
  using namespace fc_softmax;
  const auto start = [&]<class A>(A) {
    start_kernel(slab_count<A>, args.rows, threads_for<A>(args.slab, kCountThreads), context, args);
  };
  args.scores.dtype == ScalarType::Double ? start(double{}) : start(float{});
}

template <>
void cuda_kernel(const fc_softmax::SlabGrad& args, const CudaContext& context) {
  using namespace fc_softmax;
  dispatch_scores(args, [&]<class T, class Chosen>(T, Chosen) {
    const int threads = threads_for<T>(args.slab, kGradThreads);
    const int64_t across = ceil_div(args.slab.count, int64_t{threads} * Pack<T>::kSize);
    const int64_t down =
        std::min(ceil_div(args.rows, kGradRows),
                 ceil_div(int64_t{context.multiprocessors} * kGradBlocksPerSm, across));
    start_kernel(slab_grad<T, Chosen::value>, dim3(across, down), threads, context, args);
  });
}

}  // namespace torch_ext
