// Adds up the threads' sums of a broadcast input's gradient, in a fixed order.
#pragma once

#include <bit>

#include "core/cuda_helpers.h"
#include "core/divider.h"
#include "minmax/cuda/tuning.h"
#include "minmax/kernels.h"

namespace torch_ext::minmax {

// Some dimensions of an array.
struct Axes {
  int dims = 0;
  int64_t count = 1;
  Divider sizes[kMaxDims];
  int64_t strides[kMaxDims] = {};

  void add(int64_t size, int64_t stride) {
    sizes[dims] = Divider(size);
    strides[dims++] = stride;
    count *= size;
  }

  __device__ int64_t offset(int64_t index) const {
    int64_t sum = 0;
    int dim = 0;
#pragma unroll 1
    for (; dim + 1 < dims; ++dim) {
      const auto [outer, position] = sizes[dim].divide(index);
      sum += position * strides[dim];
      index = outer;
    }
    return sum + index * strides[dim];
  }
};

// Writes [gridDim.y, kept] sums. One block axis runs over outputs and the other over their terms,
// with threadIdx.x on whichever is innermost in memory.
template <class Sum, class Out>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(const Sum* terms, Out* outputs, const __grid_constant__ Axes kept,
               const __grid_constant__ Axes summed, bool terms_innermost) {
  __shared__ Sum totals[kSumThreads];
  const unsigned lanes = terms_innermost ? blockDim.x : blockDim.y;
  const unsigned lane = terms_innermost ? threadIdx.x : threadIdx.y;
  const int64_t output =
      int64_t{blockIdx.x} * (kSumThreads / lanes) + (terms_innermost ? threadIdx.y : threadIdx.x);
  Sum total = 0;
  if (output < kept.count) {
    terms += kept.offset(output);
    const int64_t step = int64_t{lanes} * gridDim.y;
    constexpr int kBatch = 8;  // loads in flight
    for (int64_t term = int64_t{blockIdx.y} * lanes + lane; term < summed.count;) {
      Sum batch[kBatch];
#pragma unroll
      for (Sum& value : batch) {
        value = term < summed.count ? terms[summed.offset(term)] : 0;
        term += step;
      }
      for (const Sum value : batch) total += value;
    }
  }
  Sum* mine = totals + threadIdx.y * blockDim.x + threadIdx.x;
  const unsigned lane_stride = terms_innermost ? 1 : blockDim.x;
  for (unsigned distance = lanes / 2; distance > 0; distance /= 2) {
    if (lane >= distance && lane < 2 * distance) *mine = total;
    __syncthreads();
    if (lane < distance) total += mine[distance * lane_stride];
  }
  if (lane == 0 && output < kept.count) outputs[blockIdx.y * kept.count + output] = total;
}

template <class Sum, class Out>
void add_up(const Args& args, const Sum* terms, Out* outputs, const Axes& kept, const Axes& summed,
            bool terms_innermost, const CudaContext& context) {
  const auto power_of_two = [](int64_t count, int64_t most) {
    return std::bit_ceil(static_cast<unsigned>(std::min(count, most)));
  };
  const unsigned neighbours = terms_innermost ? 1 : power_of_two(kept.count, 16);
  const unsigned lanes = power_of_two(ceil_div(summed.count, 8), kSumThreads / neighbours);
  const unsigned outputs_per_block = kSumThreads / lanes;
  const dim3 block =
      terms_innermost ? dim3(lanes, outputs_per_block) : dim3(outputs_per_block, lanes);
  const int64_t blocks = ceil_div(kept.count, outputs_per_block);
  const int64_t terms_per_thread = summed.count / lanes;
  if (terms_per_thread <= 32) {
    return start_kernel(sum_kernel<Sum, Out>, blocks, block, context, terms, outputs, kept, summed,
                        terms_innermost);
  }
  const int64_t parts = std::min<int64_t>(terms_per_thread / 16, 1024);
  Sum* partials = static_cast<Sum*>(args.allocate_scratch(parts * kept.count * sizeof(Sum)));
  start_kernel(sum_kernel<Sum, Sum>, dim3(blocks, parts), block, context, terms, partials, kept,
               summed, terms_innermost);
  Axes columns;
  Axes rows;
  columns.add(kept.count, 1);
  rows.add(parts, kept.count);
  add_up(args, partials, outputs, columns, rows, /*terms_innermost=*/false, context);
}

}  // namespace torch_ext::minmax
