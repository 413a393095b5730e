// The loss's row kernels.
#pragma once

#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

// What each row counts for in a mean.
struct WeighRows : RowKernel {
  static constexpr bool kWarpPerItem = false;
  TargetColumns ids;
  const void* class_weight;
  void* weights;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const bool counted = !ids.is_ignored(row) && ids.is_valid(row);
    const auto* of_class = static_cast<const A*>(class_weight);
    static_cast<A*>(weights)[row] = !counted              ? 0
                                    : of_class != nullptr ? of_class[ids.targets[row]]
                                                          : 1;
  }
};

// Merges the ranks' statistics into each row's loss and gradient.
struct CombineRanks : RowKernel {
  static constexpr bool kWarpPerItem = false;
  StatsByRank stats;
  TargetColumns ids;
  const void* weights;
  Formula formula;
  void* losses;
  bool* correct;
  void* grads;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const RowStats<A> merged = stats.merged<A>(row);
    A class_count = 0;
    A all_class_weights = 0;
    for (int64_t rank = 0; formula.label_smoothing != 0 && rank < stats.ranks; ++rank) {
      class_count += stats.at<A>(rank, items).exp_sum;
      all_class_weights += stats.at<A>(rank, items).weight_sum;
    }
    const bool counted = !ids.is_ignored(row);
    RowLoss<A> result{};
    if (counted) {
      const A weight = static_cast<const A*>(weights)[row];
      result = row_loss(formula, merged, weight, class_count, all_class_weights);
    }
    static_cast<A*>(losses)[row] = result.loss;
    static_cast<RowGrad<A>*>(grads)[row] = result.grad;
    correct[row] = counted && merged.target_without_margin > merged.max;
  }
};

// Multiplies each row's gradient by the one that came in.
struct ScaleRowGrads : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const void* unit_grads;
  TargetColumns ids;
  const void* incoming;  // null for ones
  int64_t incoming_stride;
  const void* divisor;  // of a mean, or null
  void* grads;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    A factor = incoming != nullptr ? static_cast<const A*>(incoming)[row * incoming_stride] : 1;
    if (divisor != nullptr) factor /= *static_cast<const A*>(divisor);
    if (ids.is_ignored(row)) factor = 0;
    const RowGrad<A> unit = static_cast<const RowGrad<A>*>(unit_grads)[row];
    static_cast<RowGrad<A>*>(grads)[row] = {unit.max, unit.softmax * factor,
                                            unit.smoothing * factor, unit.target * factor};
  }
};

// Adds a range of classes to the running statistics. With `grads`, backward sums that range's
// vectors by their exponentials, and `decays` brings the earlier sums to the same maximum.
struct AddClassRange : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const void* of_range;
  bool is_first;
  void* stats;
  void* grads;
  void* decays;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    RowStats<A> running = is_first ? RowStats<A>() : static_cast<RowStats<A>*>(stats)[row];
    const A before = running.max;
    running.merge(static_cast<const RowStats<A>*>(of_range)[row]);
    static_cast<RowStats<A>*>(stats)[row] = running;
    // A row that has met no class has no maximum to measure from.
    const bool is_blank = running.exp_sum == 0;
    static_cast<RowGrad<A>*>(grads)[row] = is_blank ? RowGrad<A>() : RowGrad<A>{running.max, 1};
    static_cast<A*>(decays)[row] = std::exp(before - running.max);
  }
};

// Splits each RowGrad into the factor on those sums, and a RowGrad of the target alone.
struct SplitRowGrads : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const void* grads;
  const void* stats;
  double input_factor;
  void* factors;
  void* of_targets;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const RowGrad<A> grad = static_cast<const RowGrad<A>*>(grads)[row];
    const A max = static_cast<const RowStats<A>*>(stats)[row].max;
    static_cast<A*>(factors)[row] = A(input_factor) * grad.softmax * std::exp(max - grad.max);
    static_cast<RowGrad<A>*>(of_targets)[row] = {.target = grad.target};
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_LOSS_KERNEL(APPLY) \
  APPLY(fc_softmax::WeighRows);        \
  APPLY(fc_softmax::CombineRanks);     \
  APPLY(fc_softmax::ScaleRowGrads);    \
  APPLY(fc_softmax::AddClassRange);    \
  APPLY(fc_softmax::SplitRowGrads)

namespace torch_ext {
TE_FOR_EACH_LOSS_KERNEL(TE_DECLARE_KERNEL);
}
