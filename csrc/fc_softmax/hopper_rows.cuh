// The kernel behind SweepRows. Logits are in units of log 2 here.
#pragma once

#include "fc_softmax/hopper_pipeline.cuh"

namespace torch_ext::fc_softmax::hopper {

// Each row's negated maximum, its softmax factor, and the bits of its target's place in the slab.
__global__ void pack_row_factors(SweepRows args) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  const TileLogits& logits = args.logits;
  if (row >= round_up(logits.rows, kTile)) return;
  const RowGrad<float> grad = row < logits.rows ? args.row_grads[row] : RowGrad<float>{};
  const int64_t column = row < logits.rows ? logits.columns[row] - logits.slab.first : -1;
  const int target = column >= 0 && column < logits.slab.count ? column : -1;
  reinterpret_cast<float4*>(args.factors)[row] = {-grad.max * kLog2E, grad.softmax,
                                                  __int_as_float(target), 0};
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
  if (features % 2 == 0 && out.dtype == ScalarType::Float) {
    auto* pairs = reinterpret_cast<float2*>(out.row<float>(row));
    each_pair([&](int feature, float low, float high) { pairs[feature / 2] = {low, high}; });
  } else if (features % 2 == 0 && out.dtype == c10::CppTypeToScalarType<T>::value) {
    auto* pairs = reinterpret_cast<uint32_t*>(out.row<T>(row));
    each_pair([&](int feature, float low, float high) { pairs[feature / 2] = pack_pair<T>(low, high); });
  } else {
    each_pair([&](int feature, float low, float high) {
      out.store(row, feature, low);
      if (feature + 1 < features) out.store(row, feature + 1, high);
    });
  }
}

template <int kPanels>
using RowRing = Ring<kPanels, 4, false>;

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
    float totals[4] = {};
    const auto weigh = [&](int /*index*/) {
#pragma unroll
      for (int column = 0; column < kEntries / 2; ++column) {
        const int place = column / 2 * 8 + 2 * Worker::quad_lane() + column % 2;
        const float4 row = load_shared(consumer.ring.factors() + 16 * place);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float& entry = consumer.tile[column / 2 * 4 + 2 * half + column % 2];
          entry = row.y * power_of_two(fmaf(entry, scale[half], bias[half]) + row.x);
          if (__float_as_int(row.z) == own[half]) entry = 0;
          totals[2 * half + column % 2] += entry;
        }
      }
    };
    consumer.sweep_and_sum(item, sums, weigh, [] {});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(totals[2 * half] + totals[2 * half + 1]);
      if (args.grad_bias != nullptr && own[half] < logits.slab.count && Worker::quad_lane() == 0) {
        args.grad_bias[own[half]] = total;
      }
      if (args.finish.out.data == nullptr) continue;
      store_class_grad<T>(consumer, sums, half, own[half], scale[half] / kLog2E, args.finish);
    }
  });
}

}  // namespace torch_ext::fc_softmax::hopper
