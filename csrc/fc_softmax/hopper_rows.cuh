// The kernel behind SweepRows. Logits are in units of log 2 here.
#pragma once

#include "fc_softmax/hopper_pipeline.cuh"

namespace torch_ext::fc_softmax::hopper {

// Per tile: each row's negated maximum and softmax factor, then their targets' places in the slab.
__global__ void pack_row_factors(SweepRows args) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const TileLogits& logits = args.logits;
  if (row >= round_up(logits.rows, kTile)) return;
  const RowGrad<float> grad = row < logits.rows ? args.row_grads[row] : RowGrad<float>{};
  const int64_t column = row < logits.rows ? logits.columns[row] - logits.slab.first : -1;
  const int target = column >= 0 && column < logits.slab.count ? column : -1;
  float* tile = args.factors + row / kTile * kTile * kRowFactors;
  reinterpret_cast<float2*>(tile)[row % kTile] = {-grad.max * kLog2E, grad.softmax};
  tile[2 * kTile + row % kTile] = __int_as_float(target);
}

// As finish_classes, on the registers. `factor` comes first.
template <class T, class Worker>
TE_PTX void store_class_grad(const Worker& consumer, const float (&sums)[Worker::kSums], int half,
                             int64_t index, float factor, const FinishClasses& finish) {
  const auto held = [&](int j) { return unpack_pair<T>(consumer.held[j / 2][2 * (j % 2) + half]); };
  const bool inside = index < finish.slab.count;
  float radial = 0;
  if (finish.inverse_norms != nullptr) {
#pragma unroll
    for (int j = 0; j < Worker::kSums / 4; ++j) {
      radial += sums[4 * j + 2 * half] * held(j).x + sums[4 * j + 2 * half + 1] * held(j).y;
    }
    radial = quad_sum(radial);
    const float inverse = inside ? static_cast<const float*>(finish.inverse_norms)[index] : 0;
    if (finish.normalized) factor *= inverse;
    if (!finish.normalized) radial = radial * inverse * inverse;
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

template <int kPanels>
using RowRing = Ring<kPanels, kRowFactors, false>;

template <class T, int kPanels>
__global__ void __launch_bounds__(kThreads, 1)
    sum_rows(const __grid_constant__ Stream stream, const __grid_constant__ SweepRows args) {
  using Worker = Consumer<T, RowRing<kPanels>>;
  run_pipeline<T, RowRing<kPanels>>(stream, [&](auto& consumer, const Item& item) {
    const TileLogits& logits = args.logits;
    int own[2];
    float scale[2];
    float bias[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      own[half] = Worker::held_index(item, half);
      const auto value = [&](const void* array, float absent) {
        return array != nullptr ? static_cast<const float*>(array)[own[half]] : absent;
      };
      scale[half] = float(logits.scale) * value(logits.class_scale, 1) * kLog2E;
      bias[half] = value(logits.bias, 0) * kLog2E;
    }
    float sums[Worker::kSums];
    float totals[2] = {};
    const auto weigh = [&](int /*index*/) {
      float (&tile)[kEntries] = consumer.tile;
      const uint32_t factors = consumer.ring.factors();
#pragma unroll
      for (int j = 0; j < kEntries / 4; ++j) {
        const float4 pair = load_shared(factors + 64 * j + 16 * Worker::quad_lane());
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float logit = fmaf(tile[4 * j + i], scale[i / 2], bias[i / 2]);
          tile[4 * j + i] = i % 2 == 0 ? pair.y * power_of_two(logit + pair.x)
                                       : pair.w * power_of_two(logit + pair.z);
        }
      }
      // Few tiles have a row whose target is among the warp's 16 classes.
      const uint32_t targets = factors + kTile * sizeof(float2);
      const float4 some = load_shared(targets + threadIdx.x % kWarpSize * sizeof(float4));
      const auto is_near = [&](float bits) { return __float_as_int(bits) >> 4 == own[0] >> 4; };
      if (__any_sync(kAllLanes,
                     is_near(some.x) | is_near(some.y) | is_near(some.z) | is_near(some.w))) {
#pragma unroll
        for (int j = 0; j < kEntries / 4; ++j) {
          const float4 four = load_shared(targets + 32 * j + Worker::quad_lane() / 2 * 16);
          const bool upper = Worker::quad_lane() % 2 != 0;
          const float bits[] = {upper ? four.z : four.x, upper ? four.w : four.y};
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (__float_as_int(bits[i % 2]) == own[i / 2]) tile[4 * j + i] = 0;
          }
        }
      }
      if (args.grad_bias == nullptr) return;
#pragma unroll
      for (int at = 0; at < kEntries; ++at) totals[at / 2 % 2] += tile[at];
    };
    consumer.sweep_and_sum(item, sums, weigh, [] {});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(totals[half]);
      if (args.grad_bias != nullptr && own[half] < logits.slab.count && Worker::quad_lane() == 0) {
        args.grad_bias[own[half]] = total;
      }
      if (args.finish.out.data == nullptr) continue;
      store_class_grad<T>(consumer, sums, half, own[half], scale[half] / kLog2E, args.finish);
    }
  });
}

}  // namespace torch_ext::fc_softmax::hopper
