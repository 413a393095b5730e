// Launches Hopper's kernels.
#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/sm90/kernels.h"
#include "fc_softmax/cuda/sm90/stream_classes.cuh"
#include "fc_softmax/cuda/sm90/stream_rows.cuh"

namespace torch_ext {
namespace fc_softmax::sm90 {
namespace {

// A thread block per row. It merges partial_stats by a formula of its own, not RowStats::merge.
// Thread f merges feature f of partial_input_grad.
__global__ void merge_splits(MergeSplits args) {
  static_assert(kSmallBlock >= kMaxFusedFeatures);
  const int64_t row = blockIdx.x;
  const RowStats<float> before = args.stats[row];
  const auto part = [&](int split) { return args.partial_stats + 2 * (split * args.rows + row); };
  float max = before.max;
  for (int split = 0; split < args.splits; ++split) max = std::fmax(max, part(split)[0]);

  const bool has_sum = args.sums != nullptr && threadIdx.x < args.features;
  const int64_t at = row * args.features + threadIdx.x;
  const float decay = std::exp(before.max - max);
  float exp_sum = before.exp_sum * decay;
  float sum = has_sum ? args.sums[at] * decay : 0;
  for (int split = 0; split < args.splits; ++split) {
    const float weight = std::exp(part(split)[0] - max);
    exp_sum += weight * part(split)[1];
    if (has_sum) sum += weight * args.partial_input_grad[split * args.rows * args.features + at];
  }
  if (has_sum) args.sums[at] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  args.stats[row].max = max;
  args.stats[row].exp_sum = exp_sum;
  if (args.sums != nullptr) args.row_scales[row] = {max, 1};
}

__global__ void check_references(CheckReferences args) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (row >= args.rows) return;
  const float max = args.stats[row].max;
  if (std::fabs(max - args.row_scales[row].reference) <= kMaxReferenceError) return;
  args.row_scales[row].reference = max;
  args.block_flags[row / kTile] = 1;
}

// The build turns every 9.0 target into 9.0a.
constexpr bool kBuilt = [] {
  constexpr int kTargets[] = {__CUDA_ARCH_LIST__};
  return std::count(std::begin(kTargets), std::end(kTargets), 900) > 0;
}();

// For TMA, in boxes of `box_rows` x 64 entries. Outside the matrix, it loads zeros and stores
// nothing.
CUtensorMap make_tensor_map(const Matrix& matrix, int64_t rows, int64_t columns,
                            uint32_t box_rows) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
#else
    check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows)};
  const cuuint64_t stride = matrix.row_stride * 2;
  const cuuint32_t box[] = {kPanelFeatures, box_rows};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  if (encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, sizes, &stride, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS) {
    throw std::runtime_error("torch_ext: the driver refused a tensor map");
  }
  return map;
}

Stream make_stream(const Operands& operands, bool streams_classes) {
  Matrix vectors = operands.vectors;
  vectors.row_stride = operands.rows.row_stride;  // that of a single vector is arbitrary
  const std::pair classes{vectors, operands.logits.slab.count};
  const std::pair rows{operands.rows, operands.logits.rows};
  const auto [streamed, streamed_count] = streams_classes ? classes : rows;
  const auto [held, held_count] = streams_classes ? rows : classes;
  return {.streamed = make_tensor_map(streamed, streamed_count, streamed.row_stride, kTile),
          .aux = operands.aux,
          .held = static_cast<const uint32_t*>(held.data),
          .held_count = held_count,
          .features = static_cast<int>(held.row_stride),
          .tile_count = static_cast<int>(ceil_div(streamed_count, kTile)),
          .splits = 1};
}

#ifdef __CUDACC__
template <class Kernel, class... Args>
void start_with_shared_memory(Kernel kernel, dim3 grid, dim3 block, int bytes,
                              const CudaContext& context, const Args&... args) {
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
  kernel<<<grid, block, bytes, context.stream>>>(args...);
  check_cuda(cudaGetLastError());
}
#endif

template <class Pipeline, class Kernel, class... Args>
void start_pipeline(Kernel kernel, const CudaContext& context, const Stream& stream,
                    const Args&... args) {
  const int64_t items = ceil_div(stream.held_count, kTile) * stream.splits;
  start_with_shared_memory(kernel, std::min<int64_t>(items, context.multiprocessors), kThreads,
                           Pipeline::kBytes, context, stream, args...);
}

// Calls body(T{}, panels) with the fewest of kChoices panels that cover the features.
template <int... kChoices, class Body>
void dispatch_shape(const Matrix& rows, const Body& body) {
  const auto with_type = [&](auto panels) {
    if (rows.row_stride > panels * kPanelFeatures) return false;
    rows.dtype == ScalarType::Half ? body(c10::Half{}, panels) : body(c10::BFloat16{}, panels);
    return true;
  };
  (with_type(std::integral_constant<int, kChoices>{}) || ...);
}

void start(const StreamClasses& args, const CudaContext& context) {
  const SlabLogits& logits = args.logits;
  const bool half = args.rows.dtype == ScalarType::Half;
  start_kernel(half ? pack_class_aux<c10::Half> : pack_class_aux<c10::BFloat16>,
               ceil_div(logits.slab.count, kTile), kTile, context, logits, args.aux);
  Stream stream = make_stream(args, true);
  stream.splits = args.splits;
  stream.block_flags = args.block_flags;
  if (args.partial_input_grad != nullptr) {
    return dispatch_shape<1, 2>(args.rows, [&](auto type, auto panels) {
      constexpr int kPanels = decltype(panels)::value;
      start_pipeline<SumPipeline<kPanels>>(sum_classes<decltype(type), kPanels>, context, stream,
                                           args);
    });
  }
  CUtensorMap out{};
  if (logits.scores.data != nullptr)
    out = make_tensor_map(logits.scores, logits.rows, logits.slab.count, 16);
  dispatch_shape<2, 4, 6, 8>(args.rows, [&](auto type, auto panels) {
    constexpr int kPanels = decltype(panels)::value;
    start_pipeline<StorePipeline<kPanels>>(store_classes<decltype(type), kPanels>, context, stream,
                                           args, out);
  });
}

void start(const StreamRows& args, const CudaContext& context) {
  const bool half = args.rows.dtype == ScalarType::Half;
  start_kernel(half ? pack_row_aux<c10::Half> : pack_row_aux<c10::BFloat16>,
               ceil_div(args.logits.rows, kTile), kTile, context, args);
  const Stream stream = make_stream(args, false);
  dispatch_shape<1, 2>(args.rows, [&](auto type, auto panels) {
    constexpr int kPanels = decltype(panels)::value;
    start_pipeline<SumPipeline<kPanels>>(sum_rows<decltype(type), kPanels>, context, stream, args);
  });
}

}  // namespace
}  // namespace fc_softmax::sm90

namespace sm90 = fc_softmax::sm90;

template <>
void cuda_kernel(const sm90::IsAvailable& args, const CudaContext& context) {
  *args.result = sm90::kBuilt && context.compute_capability == 90;
}

template <>
void cuda_kernel(const sm90::StreamClasses& args, const CudaContext& context) {
  sm90::start(args, context);
}

template <>
void cuda_kernel(const sm90::StreamRows& args, const CudaContext& context) {
  sm90::start(args, context);
}

template <>
void cuda_kernel(const sm90::MergeSplits& args, const CudaContext& context) {
  start_kernel(sm90::merge_splits, args.rows, sm90::kSmallBlock, context, args);
}

template <>
void cuda_kernel(const sm90::CheckReferences& args, const CudaContext& context) {
  start_kernel(sm90::check_references, ceil_div(args.rows, sm90::kSmallBlock), sm90::kSmallBlock,
               context, args);
}

}  // namespace torch_ext
