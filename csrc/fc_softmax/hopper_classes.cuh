// The kernel behind SweepClasses. Logits are in units of log 2 here.
#pragma once

#include "fc_softmax/hopper_pipeline.cuh"

namespace torch_ext::fc_softmax::hopper {

// Each class's scale and bias. Padding classes are masked by their bias.
__global__ void pack_class_factors(TileLogits logits, float2* factors) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= round_up(logits.slab.count, kTile)) return;
  const auto value = [&](const void* array, float absent) {
    return array != nullptr ? static_cast<const float*>(array)[index] : absent;
  };
  factors[index] = {float(logits.scale) * value(logits.class_scale, 1) * kLog2E,
                    index < logits.slab.count ? value(logits.bias, 0) * kLog2E : kMasked<float>};
}

// A running softmax over the thread's columns of its two rows.
template <class Consumer>
struct RunningSoftmax {
  TE_PTX RunningSoftmax(Consumer& consumer, const SweepClasses& args, const Item& item)
      : consumer(consumer) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Consumer::held_index(item, half);
      const TileLogits& logits = args.logits;
      const int64_t column = row < logits.rows ? logits.columns[row] - logits.slab.first : -1;
      target[half] = column >= 0 && column < logits.slab.count ? column : -1;
    }
  }

  // The scales and biases of columns 8 j + 2 (lane % 4) and the next.
  TE_PTX float4 factors(int j) const {
    return load_shared(consumer.ring.factors() + 64 * j + 16 * Consumer::quad_lane());
  }

  // Turns the tile's dot products into 2^(logit - max + lift).
  TE_PTX void advance(int index, float lift) {
    float (&tile)[kEntries] = consumer.tile;
#pragma unroll
    for (int j = 0; j < kEntries / 4; ++j) {
      const float4 pair = factors(j);
#pragma unroll
      for (int at = 4 * j; at < 4 * j + 4; at += 2) {
        tile[at] = fmaf(tile[at], pair.x, pair.y);
        tile[at + 1] = fmaf(tile[at + 1], pair.z, pair.w);
      }
    }
    if (target[0] >> 7 == index || target[1] >> 7 == index) {
      static_assert(kTile == 1 << 7);
#pragma unroll
      for (int at = 0; at < kEntries; ++at) {
        const int place = target[at / 2 % 2] - index * kTile - 2 * Consumer::quad_lane();
        if (place == at / 4 * 8 + at % 2) tile[at] = kMasked<float>;
      }
    }

    float largest[4] = {max[0], max[0], max[1], max[1]};
#pragma unroll
    for (int at = 0; at < kEntries; ++at) largest[at % 4] = fmaxf(largest[at % 4], tile[at]);
    float offset[2];
    float added[4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float updated = quad_max(fmaxf(largest[2 * half], largest[2 * half + 1]));
      decay[half] = power_of_two(max[half] - updated);
      max[half] = updated;
      offset[half] = lift - updated;
    }
#pragma unroll
    for (int at = 0; at < kEntries; ++at) {
      tile[at] = power_of_two(tile[at] + offset[at / 2 % 2]);
      added[at % 4] += tile[at];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sum[half] = fmaf(sum[half], decay[half], added[2 * half] + added[2 * half + 1]);
    }
  }

  // Multiplies the tile by the classes' scales, but for the factor that common_scale() gives.
  TE_PTX void apply_scales(const TileLogits& logits) {
    if (logits.class_scale == nullptr) return;
#pragma unroll
    for (int j = 0; j < kEntries / 4; ++j) {
      const float4 pair = factors(j);
#pragma unroll
      for (int i = 0; i < 4; ++i) consumer.tile[4 * j + i] *= i % 2 == 0 ? pair.x : pair.z;
    }
  }

  TE_PTX static float common_scale(const TileLogits& logits) {
    return logits.class_scale == nullptr ? float(logits.scale) : 1 / kLog2E;
  }

  TE_PTX void store_stats(const SweepClasses& args, const Item& item, float lift) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Consumer::held_index(item, half);
      const float total = quad_sum(sum[half]) * power_of_two(-lift);
      if (args.partial_stats != nullptr && row < args.logits.rows && Consumer::quad_lane() == 0) {
        reinterpret_cast<float2*>(args.partial_stats)[item.split * args.logits.rows + row] = {
            max[half] / kLog2E, total};
      }
    }
  }

  Consumer& consumer;
  int target[2];
  float max[2] = {-1e30F, -1e30F};  // finite in either unit
  float sum[2] = {};
  float decay[2];  // what the last tile's maximum did to earlier terms
};

template <int kPanels>
using SumRing = Ring<kPanels, 2, false>;

// Statistics and sums.
template <class T, int kPanels>
__global__ void __launch_bounds__(kThreads, 1)
    sum_classes(const __grid_constant__ Stream stream, const __grid_constant__ SweepClasses args) {
  // Moves float16 weights to the top of their range. Their classes have one scale.
  constexpr float kLift = std::is_same_v<T, c10::Half> ? 15 : 0;
  using Worker = Consumer<T, SumRing<kPanels>>;
  run_pipeline<T, SumRing<kPanels>>(stream, [&](auto& consumer, const Item& item) {
    RunningSoftmax<Worker> softmax(consumer, args, item);
    float sums[Worker::kSums];
    consumer.sweep_and_sum(
        item, sums,
        [&](int index) {
          softmax.advance(index, kLift);
          softmax.apply_scales(args.logits);
        },
        [&] {
          if (!__any_sync(kAllLanes, softmax.decay[0] != 1 || softmax.decay[1] != 1)) return;
#pragma unroll
          for (int at = 0; at < Worker::kSums; ++at) sums[at] *= softmax.decay[at / 2 % 2];
        });
    softmax.store_stats(args, item, kLift);
    const float unit = power_of_two(-kLift) * softmax.common_scale(args.logits);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Worker::held_index(item, half);
      float* out = args.partial_sums + (item.split * args.logits.rows + row) * stream.features +
                   2 * Worker::quad_lane();
#pragma unroll
      for (int j = 0; j < Worker::kSums / 4; ++j) {
        if (row >= args.logits.rows || 8 * j >= stream.features) continue;
        *reinterpret_cast<float2*>(out + 8 * j) = {sums[4 * j + 2 * half] * unit,
                                                   sums[4 * j + 2 * half + 1] * unit};
      }
    }
  });
}

template <int kPanels>
using StoreRing = Ring<kPanels, 2, true>;

// Sends a warp's 16 rows of the tile to global memory, as two swizzled boxes.
template <class Worker>
TE_PTX void store_tile(const Worker& consumer, const CUtensorMap& out, const Item& item,
                       int index) {
  const int lane = threadIdx.x % kWarpSize;
  const uint32_t staging =
      consumer.ring.base + consumer.ring.kStagingAt + Worker::warp() * kStagingBytes;
  wait_until_stores_are_read();
  __syncwarp();
#pragma unroll
  for (int step = 0; step < kEntries / 8; ++step) {
    uint32_t fragment[4];
    consumer.pack(step, fragment);
    const int piece = (2 * (step % 4) + lane / 16) ^ (lane % 8);
    store_fragment(staging + step / 4 * (kStagingBytes / 2) + lane % 16 * 128 + piece * 16,
                   fragment);
  }
  fence_for_copies();
  __syncwarp();
  if (lane != 0) return;
  const int row = item.block * kTile + Worker::warp() * 16;
  store_box(out, index * kTile, row, staging);
  store_box(out, index * kTile + kPanelFeatures, row, staging + kStagingBytes / 2);
}

// Statistics, and the tile if there is one.
template <class T, int kPanels>
__global__ void __launch_bounds__(kThreads, 1)
    store_classes(const __grid_constant__ Stream stream, const __grid_constant__ SweepClasses args,
                  const __grid_constant__ CUtensorMap out) {
  using Worker = Consumer<T, StoreRing<kPanels>>;
  run_pipeline<T, StoreRing<kPanels>>(stream, [&](auto& consumer, const Item& item) {
    RunningSoftmax<Worker> softmax(consumer, args, item);
    const bool stores = args.logits.tile.data != nullptr;
    RowScale scales[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Worker::held_index(item, half);
      if (stores && row < args.logits.rows) scales[half] = args.row_scales[row];
      scales[half] = {scales[half].reference * kLog2E,
                      scales[half].factor * softmax.common_scale(args.logits)};
    }
    consumer.sweep(item, [&](int index) {
      softmax.advance(index, 0);
      if (!stores) return;
      softmax.apply_scales(args.logits);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor =
            scales[half].factor * power_of_two(softmax.max[half] - scales[half].reference);
#pragma unroll
        for (int j = 0; j < kEntries / 2; ++j)
          consumer.tile[j / 2 * 4 + 2 * half + j % 2] *= factor;
      }
      store_tile(consumer, out, item, index);
    });
    softmax.store_stats(args, item, 0);
  });
}

}  // namespace torch_ext::fc_softmax::hopper
