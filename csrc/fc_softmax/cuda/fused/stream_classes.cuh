// The kernels behind StreamClasses. A tile's rows are rows of the input, and its columns classes.
// Logits are multiplied by log2(e), so that exponentials are powers of two.
#pragma once

#include "fc_softmax/cuda/fused/tile.cuh"

namespace torch_ext::fc_softmax::fused {

// A thread per class. It writes the class's addend, which the GEMM adds ahead of the scales: its
// bias, or for padding a large negative number. It also writes its extra: the bits of its scale.
template <class T>
__global__ void pack_class_aux(SlabLogits logits, char* aux) {
  const int64_t index = int64_t{blockIdx.x} * kTile + threadIdx.x;
  const auto value = [&](const void* array, float absent) {
    return array != nullptr ? static_cast<const float*>(array)[index] : absent;
  };
  const bool inside = index < logits.slab.count;
  const float class_scale = inside ? value(logits.class_scale, 1) : 1;
  const float bias = inside ? value(logits.bias, 0) : kMasked<float>;
  write_aux<T>(aux, index, bias != 0 ? bias / (float(logits.scale) * class_scale) : 0,
               __float_as_int(class_scale));
}

// The online softmax over a thread's columns of its two rows. Exponentials are relative to a row's
// `reference`, which follows its maximum only when that has grown by kRescaleThreshold.
template <class Consumer>
struct OnlineSoftmax {
  using T = typename Consumer::Element;
  // Added to the exponent, to move float16 exponentials to the top of their range. That is safe
  // because in float16 the classes have no scales of their own.
  static constexpr float kLift = std::is_same_v<T, c10::Half> ? 15 - kRescaleThreshold : 0;

  TE_PTX OnlineSoftmax(Consumer& consumer, const SlabLogits& logits, const WorkItem& item)
      : consumer(consumer), logits(logits), scale_log2(float(logits.scale) * kLog2E) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Consumer::held_index(item, half);
      const int64_t column = row < logits.rows ? logits.columns[row] - logits.slab.first : -1;
      target[half] = column >= 0 && column < logits.slab.count ? column : -1;
    }
  }

  TE_PTX void apply_class_scales() {
    if (logits.class_scale == nullptr) return;
    consumer.for_each_extra(consumer.aux(), [&](float& entry, int /*half*/, int bits) {
      entry *= __int_as_float(bits);
    });
  }

  // Scales and masks the tile's dot products, and finds their maxima. If that moves a reference,
  // `moved` is set, and `decay` says what becomes of earlier terms.
  TE_PTX void inspect(int index) {
    float (&tile)[kEntries] = consumer.tile;
    apply_class_scales();
    static_assert(kTile == 1 << 7);
    // Masks each row's target if it is in this tile of classes. Entry `at` is in the thread's row
    // at / 2 % 2, and in column at / 4 * 8 + 2 * quad_lane + at % 2.
    if (__any_sync(kAllLanes, target[0] >> 7 == index || target[1] >> 7 == index)) {
#pragma unroll
      for (int at = 0; at < kEntries; ++at) {
        const int place = target[at / 2 % 2] - index * kTile - 2 * Consumer::quad_lane();
        if (place == at / 4 * 8 + at % 2) tile[at] = kMasked<float>;
      }
    }

    float largest[4] = {tile[0], tile[1], tile[2], tile[3]};
#pragma unroll
    for (int at = 4; at < kEntries; ++at) largest[at % 4] = fmaxf(largest[at % 4], tile[at]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      max[half] = fmaxf(max[half], scale_log2 * fmaxf(largest[2 * half], largest[2 * half + 1]));
    }
    moved = __any_sync(kAllLanes,
                       fmaxf(max[0] - reference[0], max[1] - reference[1]) > kRescaleThreshold);
    if (moved) move_references();
  }

  // Then turns them into 2^(logit - reference + kLift).
  TE_PTX void exponentiate() {
    float (&tile)[kEntries] = consumer.tile;
    const float offset[] = {kLift - reference[0], kLift - reference[1]};
    float added[4] = {};
#pragma unroll
    for (int at = 0; at < kEntries; ++at) {
      tile[at] = exp2_approx(fmaf(tile[at], scale_log2, offset[at / 2 % 2]));
      added[at % 4] += tile[at];
    }
    sum[0] += added[0] + added[1];
    sum[1] += added[2] + added[3];
  }

  TE_PTX void move_references() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float updated = quad_max(max[half]);
      decay[half] = exp2_approx(reference[half] - updated);
      reference[half] = updated;
      sum[half] *= decay[half];
    }
  }

  // Afterwards, `decay` makes earlier terms relative to the true maximum, without the lift.
  TE_PTX void finish(float* partial_stats, const WorkItem& item) {
    move_references();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      decay[half] *= exp2_approx(-kLift);
      const int64_t row = Consumer::held_index(item, half);
      const float total = quad_sum(sum[half]) * exp2_approx(-kLift);
      if (partial_stats != nullptr && row < logits.rows && Consumer::quad_lane() == 0) {
        reinterpret_cast<float2*>(partial_stats)[item.split * logits.rows + row] = {
            reference[half] / kLog2E, total};
      }
    }
  }

  Consumer& consumer;
  const SlabLogits& logits;
  float scale_log2;
  int target[2];
  // One for each of this thread's two rows, in base-2 units. `max` and `sum` cover only its own
  // columns, while a row's four lanes share `reference`, which lags behind their maximum. `sum`
  // adds up 2^(logit - reference + kLift), and `decay` is 2^(old reference - new reference).
  float max[2] = {-1e30F, -1e30F};  // stays finite when divided by log2(e)
  float reference[2] = {-1e30F, -1e30F};
  float sum[2] = {};
  float decay[2] = {};
  bool moved = false;
};

// Each row's statistics, and its sum of the class vectors by their exponentials. The classes must
// have no scales of their own.
template <class Worker>
__global__ void __launch_bounds__(Worker::kThreads, 1)
    sum_classes(const __grid_constant__ typename Worker::Params stream,
                const __grid_constant__ StreamClasses args) {
  Worker::run(stream, [&](auto& consumer, const WorkItem& item) {
    __builtin_assume(args.logits.class_scale == nullptr);
    OnlineSoftmax<Worker> softmax(consumer, args.logits, item);
    float sums[Worker::kSums];
    consumer.mainloop_and_sum(
        item, sums, [&](int index) { softmax.inspect(index); },
        [&] {
          if (!softmax.moved) return;
#pragma unroll
          for (int at = 0; at < Worker::kSums; ++at) sums[at] *= softmax.decay[at / 2 % 2];
        },
        [&] { softmax.exponentiate(); });
    softmax.finish(args.partial_stats, item);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = softmax.decay[half] * float(args.logits.scale);
      const int64_t row = Worker::held_index(item, half);
      float* out = args.partial_input_grad +
                   (item.split * args.logits.rows + row) * stream.features +
                   2 * Worker::quad_lane();
#pragma unroll
      for (int j = 0; j < Worker::kSums / 4; ++j) {
        if (row >= args.logits.rows || 8 * j >= stream.features) continue;
        *reinterpret_cast<float2*>(out + 8 * j) = {sums[4 * j + 2 * half] * factor,
                                                   sums[4 * j + 2 * half + 1] * factor};
      }
    }
  });
}

// Each row's statistics, and its exponentials if logits.scores is set.
template <class Worker>
__global__ void __launch_bounds__(Worker::kThreads, 1)
    store_classes(const __grid_constant__ typename Worker::Params stream,
                  const __grid_constant__ StreamClasses args) {
  Worker::run(stream, [&](auto& consumer, const WorkItem& item) {
    OnlineSoftmax<Worker> softmax(consumer, args.logits, item);
    const bool stores = args.logits.scores.data != nullptr;
    RowScale scales[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = Worker::held_index(item, half);
      if (stores && row < args.logits.rows) scales[half] = args.row_scales[row];
      scales[half] = {scales[half].reference * kLog2E + softmax.kLift,
                      scales[half].factor * float(args.logits.scale)};
    }
    consumer.mainloop(item, [&](int index) {
      softmax.inspect(index);
      softmax.exponentiate();
      if (!stores) return;
      softmax.apply_class_scales();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float factor =
            scales[half].factor * exp2_approx(softmax.reference[half] - scales[half].reference);
#pragma unroll
        for (int j = 0; j < kEntries / 2; ++j)
          consumer.tile[j / 2 * 4 + 2 * half + j % 2] *= factor;
      }
      consumer.store_tile(stream, item, index);
    });
    softmax.finish(args.partial_stats, item);
  });
}

}  // namespace torch_ext::fc_softmax::fused
