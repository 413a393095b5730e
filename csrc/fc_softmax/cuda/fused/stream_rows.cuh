// The kernel behind StreamRows. A tile's rows are classes, and its columns rows of the input.
// Logits are multiplied by log2(e), so that exponentials are powers of two.
#pragma once

#include "fc_softmax/cuda/fused/tile.cuh"

namespace torch_ext::fc_softmax::fused {

// The gradient by a logit is softmax * exp(logit - max); see RowGrad. So a row's addend is log
// |softmax| - max. Its extra is the place of its target in the slab, and the sign of `softmax`.
constexpr int kNoTarget = std::numeric_limits<int>::max();
constexpr int kSignBit = ~kNoTarget;

template <class T>
__global__ void pack_row_aux(StreamRows args) {
  const int64_t row = int64_t{blockIdx.x} * kTile + threadIdx.x;
  const SlabLogits& logits = args.logits;
  const RowGrad<float> grad = row < logits.rows ? args.row_grads[row] : RowGrad<float>{};
  const int64_t column = row < logits.rows ? logits.columns[row] - logits.slab.first : -1;
  const int target = column >= 0 && column < logits.slab.count ? column : kNoTarget;
  // An infinite factor must not be clamped to a finite one.
  const float size = isinf(grad.softmax) ? NAN : logf(fabsf(grad.softmax));
  write_aux<T>(args.aux, row, (size - grad.max) / float(logits.scale),
               target | (grad.softmax < 0 ? kSignBit : 0));
}

template <class T>
TE_PTX float2 unpack_pair(uint32_t pair) {
  return {T(pair & 0xffff, T::from_bits()), T(pair >> 16, T::from_bits())};
}

// Stores the gradient of one held class from `sums`. It does FinishClasses' work in registers, and
// under cosine_scale needs the held vectors normalised.
template <class Worker>
TE_PTX void store_class_grad(const Worker& consumer, const float (&sums)[Worker::kSums], int half,
                             int64_t index, float factor, const FinishClasses& finish) {
  using T = typename Worker::Element;
  const auto held = [&](int j) { return unpack_pair<T>(consumer.held[j / 2][2 * (j % 2) + half]); };
  const bool inside = index < finish.slab.count;
  float radial = 0;
  if (finish.inverse_norms != nullptr) {
#pragma unroll
    for (int j = 0; j < Worker::kSums / 4; ++j) {
      radial += sums[4 * j + 2 * half] * held(j).x + sums[4 * j + 2 * half + 1] * held(j).y;
    }
    radial = quad_sum(radial);
    const float inverse = inside ? static_cast<const float*>(finish.inverse_norms)[index] : 1;
    if (is_clamped(inverse)) radial = 0;
    factor *= inverse;
  }
  if (!inside) return;
  if (finish.factor != nullptr) factor *= *static_cast<const float*>(finish.factor);
  const Matrix& out = finish.out;
  const int64_t row = finish.slab.first + index;
  const int features = finish.features;
  const auto each_pair = [&](const auto& store) {
#pragma unroll
    for (int j = 0; j < Worker::kSums / 4; ++j) {
      const int feature = 8 * j + 2 * Worker::quad_lane();
      if (feature >= features) continue;
      store(feature, factor * (sums[4 * j + 2 * half] - radial * held(j).x),
            factor * (sums[4 * j + 2 * half + 1] - radial * held(j).y));
    }
  };
  if (out.dtype == ScalarType::Float) {
    auto* pairs = reinterpret_cast<float2*>(out.row<float>(row));
    each_pair([&](int feature, float low, float high) { pairs[feature / 2] = {low, high}; });
  } else {
    auto* pairs = reinterpret_cast<uint32_t*>(out.row<T>(row));
    each_pair(
        [&](int feature, float low, float high) { pairs[feature / 2] = pack_pair<T>(low, high); });
  }
}

// Each class's sum of the rows by their logits' gradients. The classes must have no scales of their
// own.
template <class Worker>
__global__ void __launch_bounds__(Worker::kThreads, 1)
    sum_rows(const __grid_constant__ typename Worker::Params stream,
             const __grid_constant__ StreamRows args) {
  Worker::run(stream, [&](auto& consumer, const WorkItem& item) {
    const SlabLogits& logits = args.logits;
    const float scale_log2 = float(logits.scale) * kLog2E;
    const int first = Worker::held_index(item, 0);  // the other class is 8 further on
    float bias[2] = {};
    if (logits.bias != nullptr) {
      bias[0] = static_cast<const float*>(logits.bias)[first] * kLog2E;
      bias[1] = static_cast<const float*>(logits.bias)[first + 8] * kLog2E;
    }
    float sums[Worker::kSums];
    float totals[2] = {};
    const auto epilogue = [&](int /*index*/) {
      float (&tile)[kEntries] = consumer.tile;
      const int4 some = load_shared(consumer.aux() + kExtrasAt + threadIdx.x % kWarpSize * 16);
#pragma unroll
      for (int at = 0; at < kEntries; ++at) {
        tile[at] = exp2_approx(fmaf(tile[at], scale_log2, bias[at / 2 % 2]));
      }
      // Few tiles have a negative factor, or a target among the warp's 16 classes.
      const auto matters = [&](int extra) { return (extra < 0) | (extra >> 4 == first >> 4); };
      if (__any_sync(kAllLanes,
                     matters(some.x) | matters(some.y) | matters(some.z) | matters(some.w))) {
        consumer.for_each_extra(consumer.aux(), [&](float& entry, int half, int extra) {
          entry = (extra & kNoTarget) == first + 8 * half ? 0 : extra < 0 ? -entry : entry;
        });
      }
      if (args.grad_bias == nullptr) return;
#pragma unroll
      for (int at = 0; at < kEntries; ++at) totals[at / 2 % 2] += tile[at];
    };
    consumer.mainloop_and_sum(item, sums, epilogue, [] {}, [] {});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first + 8 * half;
      const float total = quad_sum(totals[half]);
      if (args.grad_bias != nullptr && index < logits.slab.count && Worker::quad_lane() == 0) {
        args.grad_bias[index] = total;
      }
      if (args.finish.out.data == nullptr) continue;
      store_class_grad(consumer, sums, half, index, float(logits.scale), args.finish);
    }
  });
}

}  // namespace torch_ext::fc_softmax::fused
