#include "collectives/math.h"
#include "core/cuda_helpers.h"

namespace torch_ext {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void rank_gradient_kernel(RankGradientArgs args) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < args.count; i += stride) {
    rank_gradient<1, T>(args, i, 1);
  }
}

}  // namespace

template <>
void cuda_kernel(const RankGradientArgs& args, const CudaContext& context) {
  dispatch_floating(args.dtype, [&]<class T>(T) {
    start_kernel(rank_gradient_kernel<T>, grid_size(args.count, kThreads, context), kThreads,
                 context, args);
  });
}

}  // namespace torch_ext
