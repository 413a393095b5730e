// Launches the fused kernels.
#include "core/cuda_helpers.h"
#include "fc_softmax/cuda/fused/kernels.h"
#include "fc_softmax/cuda/fused/stream_classes.cuh"
#include "fc_softmax/cuda/fused/stream_rows.cuh"
#include "fc_softmax/cuda/sm90/pipeline.cuh"

namespace torch_ext {
namespace fc_softmax::fused {
namespace {

// A thread block per row. It merges partial_stats by a formula of its own, not RowStats::merge.
// Thread f merges feature f of partial_input_grad.
__global__ void merge_splits(MergeSplits args) {
  static_assert(kSmallBlock >= kMaxSumFeatures);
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

Stream make_stream(const Operands& operands, bool streams_classes) {
  const SlabLogits& logits = operands.logits;
  const std::pair classes{operands.vectors.data, logits.slab.count};
  const std::pair rows{operands.rows.data, logits.rows};
  const auto [streamed, streamed_count] = streams_classes ? classes : rows;
  const auto [held, held_count] = streams_classes ? rows : classes;
  return {.streamed = static_cast<const char*>(streamed),
          .streamed_count = streamed_count,
          .aux = operands.aux,
          .held = static_cast<const uint32_t*>(held),
          .held_count = held_count,
          .out = static_cast<uint16_t*>(logits.scores.data),
          .out_stride = logits.scores.row_stride,
          .features = static_cast<int>(operands.rows.row_stride),
          .blocks = static_cast<int>(ceil_div(held_count, kTile)),
          .tile_count = static_cast<int>(ceil_div(streamed_count, kTile)),
          .splits = 1};
}

// Starts kernel_of(the Worker's type), for the Worker with the fewest of kChoices panels that cover
// the features.
template <bool kStoresTiles, int... kChoices, class Args, class KernelOf>
void start_workers(const Stream& stream, const Args& args, const CudaContext& context,
                   const KernelOf& kernel_of) {
  const auto with_type = [&]<class T, int kPanels>(T, std::integral_constant<int, kPanels>) {
    using Worker = sm90::Worker<T, kPanels, kStoresTiles>;
    start_with_shared_memory(kernel_of(std::type_identity<Worker>{}),
                             std::min(stream.item_count(), context.multiprocessors),
                             Worker::kThreads, Worker::kSharedBytes, context,
                             typename Worker::Params(stream), args);
  };
  const auto with_panels = [&](auto panels) {
    if (stream.features > panels * kPanelFeatures) return false;
    args.rows.dtype == ScalarType::Half ? with_type(c10::Half{}, panels)
                                        : with_type(c10::BFloat16{}, panels);
    return true;
  };
  (with_panels(std::integral_constant<int, kChoices>{}) || ...);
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
    return start_workers<false, 1, 2>(stream, args, context, [](auto worker) {
      return sum_classes<typename decltype(worker)::type>;
    });
  }
  start_workers<true, 2, 4, 6, 8>(stream, args, context, [](auto worker) {
    return store_classes<typename decltype(worker)::type>;
  });
}

void start(const StreamRows& args, const CudaContext& context) {
  const bool half = args.rows.dtype == ScalarType::Half;
  start_kernel(half ? pack_row_aux<c10::Half> : pack_row_aux<c10::BFloat16>,
               ceil_div(args.logits.rows, kTile), kTile, context, args);
  start_workers<false, 1, 2>(make_stream(args, false), args, context,
                             [](auto worker) { return sum_rows<typename decltype(worker)::type>; });
}

}  // namespace
}  // namespace fc_softmax::fused

namespace fused = fc_softmax::fused;

template <>
void cuda_kernel(const fused::IsAvailable& args, const CudaContext& context) {
  // The driver may have chosen an older card's code. The build turns every 9.0 target into 9.0a.
  *args.result =
      context.compute_capability == 90 && virtual_architecture(fused::merge_splits) == 90;
}

template <>
void cuda_kernel(const fused::StreamClasses& args, const CudaContext& context) {
  fused::start(args, context);
}

template <>
void cuda_kernel(const fused::StreamRows& args, const CudaContext& context) {
  fused::start(args, context);
}

template <>
void cuda_kernel(const fused::MergeSplits& args, const CudaContext& context) {
  start_kernel(fused::merge_splits, args.rows, fused::kSmallBlock, context, args);
}

template <>
void cuda_kernel(const fused::CheckReferences& args, const CudaContext& context) {
  start_kernel(fused::check_references, ceil_div(args.rows, fused::kSmallBlock), fused::kSmallBlock,
               context, args);
}

}  // namespace torch_ext
