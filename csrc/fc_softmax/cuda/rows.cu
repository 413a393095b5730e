// Runs the row kernels on a GPU: a warp or a thread per item.
#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/list_kernels.h"
#include "fc_softmax/cuda/target_kernels.h"
#include "fc_softmax/cuda/tuning.h"
#include "fc_softmax/gradient_kernels.h"
#include "fc_softmax/loss/kernels.h"
#include "fc_softmax/queries/kernels.h"
#include "fc_softmax/sampling/kernels.h"

namespace torch_ext {
namespace {

using fc_softmax::kLoadsInFlight, fc_softmax::kRowThreads;

// Spreads the loops of one item over a warp's lanes.
struct Warp {
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
  __device__ static bool is_first() { return lane() == 0; }

  __device__ static void check_class_id(bool in_range) {
    CUDA_KERNEL_ASSERT(in_range && "fc_softmax_loss: a target is not a class id");
  }

  __device__ static void check_margins(bool in_range) {
    CUDA_KERNEL_ASSERT(in_range &&
                       "fc_softmax_loss: cosine_scale, arc_margin or cos_margin is out of range");
  }

  // Calls use(i, value(i)) for each i in [begin, end).
  template <class Value, class Use>
  __device__ __forceinline__ static void each(int64_t begin, int64_t end, const Value& value,
                                              const Use& use) {
#pragma unroll 1
    for (int64_t first = begin + lane(); first < end;
         first += int64_t{kLoadsInFlight} * kWarpSize) {
      decltype(value(0)) values[kLoadsInFlight];
#pragma unroll
      for (int64_t k = 0; k < kLoadsInFlight; ++k) {
        values[k] = value(first + k * kWarpSize < end ? first + k * kWarpSize : first);
      }
#pragma unroll
      for (int64_t k = 0; k < kLoadsInFlight; ++k) {
        if (first + k * kWarpSize < end) use(first + k * kWarpSize, values[k]);
      }
    }
  }

  template <class Value>
  __device__ static void fill(const fc_softmax::Matrix& row, int64_t begin, int64_t end,
                              const Value& value) {
    each(begin, end, value, [&](int64_t i, auto element) { row.store(0, i, element); });
  }

  template <class Term>
  __device__ static auto sum(int64_t count, const Term& term) {
    decltype(term(0)) total = 0;
    each(0, count, term, [&](int64_t /*i*/, auto element) { total += element; });
    return warp_sum(total);
  }
};

template <class Kernel>
constexpr int kItemsPerBlock = Kernel::kWarpPerItem ? kRowThreads / kWarpSize : kRowThreads;

template <class A, class Kernel>
__global__ void __launch_bounds__(kRowThreads) row_kernel(Kernel kernel) {
  constexpr int64_t kItems = kItemsPerBlock<Kernel>;
  for (int64_t item = blockIdx.x * kItems + threadIdx.x / (kRowThreads / kItems);
       item < kernel.items; item += gridDim.x * kItems) {
    kernel.template run<A, Warp>(item);
  }
}

template <class Kernel>
void run_items(const Kernel& kernel, const CudaContext& context) {
  start_kernel(kernel.is_double ? row_kernel<double, Kernel> : row_kernel<float, Kernel>,
               grid_size(kernel.items, kItemsPerBlock<Kernel>, context), kRowThreads, context,
               kernel);
}

}  // namespace

#define TE_DEFINE_ROW_KERNEL(Kernel)                                 \
  template <>                                                        \
  void cuda_kernel(const Kernel& args, const CudaContext& context) { \
    run_items(args, context);                                        \
  }
TE_FOR_EACH_LOSS_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_QUERY_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_SAMPLING_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_TARGET_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_FOR_EACH_LIST_KERNEL(TE_DEFINE_ROW_KERNEL)
TE_DEFINE_ROW_KERNEL(fc_softmax::ScaleValues)
TE_DEFINE_ROW_KERNEL(fc_softmax::FindOverflow)

}  // namespace torch_ext
