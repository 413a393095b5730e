// The dense output is seen as [outer, size, inner] around one broadcast dimension (period.h). A
// thread takes 16-byte packs of it at a fixed period, which is a whole number of steps along that
// dimension. So it reads a broadcast input once and keeps it in registers, as it does the running
// sum of that input's gradient. sums.h then adds up the threads' sums.
#include <bit>

#include "core/cuda_helpers.h"
#include "core/divider.h"
#include "core/store_pack.h"
#include "minmax/cuda/period.h"
#include "minmax/cuda/sums.h"
#include "minmax/math.h"

namespace torch_ext {
namespace minmax {
namespace {

enum class Access : uint8_t {
  kDense,    // laid out as the output is, and aligned
  kFixed,    // the same at every step of a thread
  kStrided,  // anything else
};

// A segment is one [size, inner] of the output. A thread stays within its segment.
struct Launch {
  Args args;
  Divider sizes[kMaxDims];
  Access access[3];
  int64_t segments, segment, period;
  Divider packs_per_period;
  // Set if threads step along dimension 0, so that a whole segment has one broadcast value. Packs
  // may then start at the segment's first aligned element, and a thread has one sum.
  bool along_lines;
  void* sums;  // [segments, period], or along lines [segments, packs_per_period]
};

// Loaded packs are kept as words, since narrow elements would take a register each.
using Bits = Pack<uint32_t>;

__host__ __device__ bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Bits) == 0;
}

// An input's values at output elements [at, at + count), then zeros.
template <class T>
__device__ __attribute__((noinline)) Bits gather(const Launch& launch, const Input& input,
                                                 int64_t at, int count) {
  constexpr int kSize = Pack<T>::kSize;
  const int64_t line = launch.args.sizes[0];
  const int64_t stride = input.strides[0];
  const auto line_start = [&](int64_t index) {
    const T* start = static_cast<const T*>(input.data != nullptr ? input.data : &input.scalar);
    const int last = launch.args.dims - 1;
#pragma unroll 1
    for (int dim = 1; dim < last; ++dim) {
      const auto [outer, position] = launch.sizes[dim].divide(index);
      start += position * input.strides[dim];
      index = outer;
    }
    return start + index * input.strides[last];
  };
  auto [index, position] = launch.sizes[0].divide(at);
  const T* from = line_start(index) + position * stride;
  int left = static_cast<int>(std::min<int64_t>(line - position, kSize));
  if (left == kSize && count == kSize && stride == 1 && is_aligned(from)) {
    return *reinterpret_cast<const Bits*>(from);
  }
  // Found before the loop: inside it, the warp would diverge at each thread's own end of line.
  const T* next = left < count ? line_start(++index) : nullptr;
  Pack<T> pack{};
#pragma unroll
  for (int i = 0; i < kSize; ++i, --left, from += stride) {
    if (i >= count) break;
    if (left == 0) {
      from = next;
      left = static_cast<int>(std::min<int64_t>(line, kSize));
      if (i + left < count) next = line_start(++index);
    }
    pack.values[i] = *from;
  }
  return std::bit_cast<Bits>(pack);
}

template <class T, int kSize>
__device__ __forceinline__ void store(T* to, const Pack<T, kSize>& pack, int count) {
  if (count == kSize && is_aligned(to)) {
    return store_pack(to, pack);
  }
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (i < count) to[i] = pack.values[i];
  }
}

template <class T>
using Sums = Pack<Accumulator<T>, Pack<T>::kSize>;

// Calls write(pointer, pack) for each output that is not summed.
template <class T, bool kBackward, class Write>
__device__ __forceinline__ void compute(const Args& args, const Bits* loaded, Sums<T>& sums,
                                        const Write& write) {
  using Value = Accumulator<T>;
  const auto unpack = [&](int input) { return std::bit_cast<Pack<T>>(loaded[input]); };
  const Pack<T> inputs[] = {unpack(kX), unpack(kY), unpack(kBackward ? kGrad : kY)};
  Pack<T> results[2];
  const auto all_elements = [&](bool rule) {
#pragma unroll
    for (int i = 0; i < Pack<T>::kSize; ++i) {
      const Value x = inputs[kX].values[i];
      const Value y = inputs[kY].values[i];
      if constexpr (kBackward) {
        const Value grad = inputs[kGrad].values[i];
        const Gradients<Value> found = gradients(x, y, grad, rule);
        results[kX].values[i] = found.of[kX];
        results[kY].values[i] = found.of[kY];
        sums.values[i] += args.summed == kX ? found.of[kX] : found.of[kY];
      } else {
        results[0].values[i] = extremum(x, y, rule);
      }
    }
  };
  // One branch for the pack, not one for each element.
  (kBackward ? args.split_ties : args.maximum) ? all_elements(true) : all_elements(false);
#pragma unroll
  for (int side = 0; side < (kBackward ? 2 : 1); ++side) {
    if (args.outputs[side] == nullptr || side == args.summed) continue;
    write(static_cast<T*>(args.outputs[side]), results[side]);
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor<kBackward>)
    extremum_kernel(const __grid_constant__ Launch launch) {
  constexpr int kSize = Pack<T>::kSize;
  constexpr int kInputs = kBackward ? 3 : 2;
  constexpr int kSteps = kUnroll<kBackward>;
  const Args& args = launch.args;
  const auto [segment, pack] =
      launch.packs_per_period.divide(int64_t{blockIdx.x} * kThreads + threadIdx.x);
  if (segment >= launch.segments) return;
  const int64_t start = segment * launch.segment;
  int64_t end = start + launch.segment;
  const int64_t body = launch.along_lines ? std::min(round_up(start, kSize), end) : start;
  int64_t at = body + pack * kSize;
  const auto count_at = [&] { return static_cast<int>(std::clamp<int64_t>(end - at, 0, kSize)); };
  const auto dense = [&](int input, int64_t offset) {
    return *reinterpret_cast<const Bits*>(static_cast<const T*>(args.inputs[input].data) + offset);
  };

  Bits inputs[kSteps][kInputs];
  bool strided = at % kSize != 0;
#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
    strided |= launch.access[input] == Access::kStrided;
    if (launch.access[input] != Access::kFixed) continue;
    inputs[0][input] = gather<T>(launch, args.inputs[input], at, count_at());
  }
  Sums<T> sums{};
  const int sum_count = count_at();

  while (!strided && at + (kSteps - 1) * launch.period + kSize <= end) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int input = 0; input < kInputs; ++input) {
        const bool fixed = launch.access[input] == Access::kFixed;
        inputs[step][input] = fixed ? inputs[0][input] : dense(input, at + step * launch.period);
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step, at += launch.period) {
      compute<T, kBackward>(args, inputs[step], sums, [&](T* output, const Pack<T>& result) {
        store_pack(output + at, result);
      });
    }
  }
  // The rest, a pack at a time. The first thread also does the elements before `body`.
  for (bool owes_head = pack == 0 && body > start; at < end || owes_head; at += launch.period) {
    if (at >= end) {
      at = start;
      end = body;
      owes_head = false;
    }
    const int count = count_at();
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      // A short pack is read afresh, so that its spare elements add zero.
      if (launch.access[input] == Access::kFixed && count == kSize) continue;
      const bool whole =
          launch.access[input] == Access::kDense && count == kSize && at % kSize == 0;
      inputs[0][input] =
          whole ? dense(input, at) : gather<T>(launch, args.inputs[input], at, count);
    }
    compute<T, kBackward>(args, inputs[0], sums, [&](T* output, const Pack<T>& result) {
      store(output + at, result, count);
    });
  }
  if (!kBackward || args.summed == kNone) return;
  auto* all_sums = static_cast<Accumulator<T>*>(launch.sums);
  if (launch.along_lines) {
    Accumulator<T> total = 0;
    for (const auto sum : sums.values) total += sum;
    all_sums[segment * launch.packs_per_period.divisor() + pack] = total;
  } else {
    store(all_sums + segment * launch.period + pack * kSize, sums, sum_count);
  }
}

Access access_of(const Args& args, const Input& input, const StepDim& step_dim) {
  bool dense = is_aligned(input.data);
  bool constant = true;
  int64_t stride = 1;
  for (int dim = 0; dim < args.dims; stride *= args.sizes[dim++]) {
    dense &= input.strides[dim] == stride;
    constant &= input.strides[dim] == 0;
  }
  if (constant || (step_dim.dim != kNone && input.strides[step_dim.dim] == 0))
    return Access::kFixed;
  return dense ? Access::kDense : Access::kStrided;
}

template <class T, bool kBackward>
void run(const Args& args, const CudaContext& context) {
  constexpr int64_t kPack = Pack<T>::kSize;
  const StepDim step_dim = choose_step_dim(args, kPack);
  int64_t steps = kUnroll<kBackward>;
  if (args.summed != kNone) {
    // Few sums cost little traffic, but four waves of blocks end more evenly than one.
    const int64_t resident =
        int64_t{context.multiprocessors} * kBlocksPerMultiprocessor<true> * kThreads;
    const int64_t packs = step_dim.outer * step_dim.size * step_dim.inner / kPack;
    const int64_t in_one_wave = ceil_div(packs, resident);
    steps = std::clamp(std::max(in_one_wave / 4, std::min<int64_t>(in_one_wave, 32)), steps,
                       kMaxTermsPerThread);
  }
  const int64_t positions = positions_per_period(step_dim, kPack, steps);

  Launch launch{.args = args,
                .segments = step_dim.outer,
                .segment = step_dim.size * step_dim.inner,
                .period = positions * step_dim.inner,
                .along_lines = step_dim.dim == 0};
  const int64_t packs_per_period = ceil_div(launch.period, kPack);
  launch.packs_per_period = Divider(packs_per_period);
  for (int dim = 0; dim < args.dims; ++dim) launch.sizes[dim] = Divider(args.sizes[dim]);
  for (const int input : {kX, kY, kGrad}) {
    launch.access[input] = access_of(args, args.inputs[input], step_dim);
  }
  using Sum = Accumulator<T>;
  const int64_t sums_along_dim = launch.along_lines ? packs_per_period : positions;
  if (args.summed != kNone) {
    launch.sums =
        args.allocate_scratch(step_dim.outer * sums_along_dim * step_dim.inner * sizeof(Sum));
  }
  start_kernel(extremum_kernel<T, kBackward>,
               ceil_div(launch.segments * packs_per_period, kThreads), kThreads, context, launch);

  if constexpr (kBackward) {
    if (args.summed == kNone) return;
    Axes kept;
    Axes summed;
    int64_t stride = 1;
    for (int dim = 0; dim < args.dims; ++dim) {
      const int64_t size = dim == step_dim.dim ? sums_along_dim : args.sizes[dim];
      (args.broadcast[dim] ? summed : kept).add(size, stride);
      stride *= size;
    }
    add_up(args, static_cast<const Sum*>(launch.sums), static_cast<T*>(args.outputs[args.summed]),
           kept, summed, args.broadcast[0], context);
  }
}

}  // namespace
}  // namespace minmax

template <>
void cuda_kernel(const minmax::Args& args, const CudaContext& context) {
  minmax::dispatch(args,
                   [&]<class T>(T, auto backward) { minmax::run<T, backward>(args, context); });
}

}  // namespace torch_ext
