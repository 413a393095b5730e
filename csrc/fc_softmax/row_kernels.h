// The steps on a few numbers per row, written once for both devices. Each kernel runs `items`
// independent items, in parallel. On a GPU an item gets a thread, or with kWarpPerItem a warp,
// whose loops `Warp` provides (cuda/rows.cu).
#pragma once

#include "fc_softmax/math.h"

namespace torch_ext::fc_softmax {

struct RowKernel {
  int64_t items;
  bool is_double;
};

// Where each row's target is among this rank's classes.
struct TargetColumns {
  const int64_t* targets;  // null if the rows have none
  int64_t ignore_index;
  int64_t total_classes;
  int64_t first_class;
  int64_t class_count;  // of the sample, if there is one
  const int64_t* sample;

  TE_HOST_DEVICE bool is_valid(int64_t row) const {
    if (targets == nullptr) return true;
    return targets[row] == ignore_index || (targets[row] >= 0 && targets[row] < total_classes);
  }

  TE_HOST_DEVICE int64_t find(int64_t row) const {
    if (targets == nullptr) return kElsewhere;
    if (targets[row] == ignore_index) return kIgnored;
    const int64_t local = targets[row] - first_class;
    if (sample == nullptr) return local >= 0 && local < class_count ? local : kElsewhere;
    // std::lower_bound compiles for a GPU, but gives wrong answers there.
    for (int64_t low = 0, high = class_count; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (sample[middle] == local) return middle;
      if (sample[middle] < local) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return kElsewhere;
  }
};

// [ranks, entries] RowStats, one for each row. Under label smoothing a last entry follows that is
// no row: its exp_sum holds the rank's number of classes, and its weight_sum the sum of their
// unscaled weights. Under sampling, only that rank knows these.
struct StatsByRank {
  const void* stats;
  int64_t ranks;
  int64_t entries;

  template <class A>
  TE_HOST_DEVICE const RowStats<A>& at(int64_t rank, int64_t row) const {
    return static_cast<const RowStats<A>*>(stats)[rank * entries + row];
  }

  template <class A>
  TE_HOST_DEVICE RowStats<A> merged(int64_t row) const {
    RowStats<A> all = at<A>(0, row);
    for (int64_t rank = 1; rank < ranks; ++rank) all.merge(at<A>(rank, row));
    return all;
  }
};

// Merges the ranks' statistics into each row's loss and gradient.
struct CombineRanks : RowKernel {
  static constexpr bool kWarpPerItem = false;
  StatsByRank stats;
  const int64_t* targets;
  const int64_t* columns;
  const void* class_weight;
  Formula formula;
  void* losses;
  void* weights;  // what each row counts for in a mean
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
    const bool counted = columns[row] != kIgnored;
    A weight = 0;
    RowLoss<A> result{};
    if (counted) {
      weight = class_weight != nullptr ? static_cast<const A*>(class_weight)[targets[row]] : 1;
      result = row_loss(formula, merged, weight, class_count, all_class_weights);
    }
    static_cast<A*>(losses)[row] = result.loss;
    static_cast<A*>(weights)[row] = weight;
    static_cast<RowGrad<A>*>(grads)[row] = result.grad;
    correct[row] = counted && merged.target_without_margin > merged.max;
  }
};

// Multiplies each row's gradient by the one that came in.
struct ScaleRowGrads : RowKernel {
  static constexpr bool kWarpPerItem = false;
  const void* unit_grads;
  const int64_t* columns;
  const void* incoming;
  int64_t incoming_stride;
  const void* divisor;  // of a mean, or null
  void* grads;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    A factor = static_cast<const A*>(incoming)[row * incoming_stride];
    if (divisor != nullptr) factor /= *static_cast<const A*>(divisor);
    if (columns[row] == kIgnored) factor = 0;
    const RowGrad<A> unit = static_cast<const RowGrad<A>*>(unit_grads)[row];
    static_cast<RowGrad<A>*>(grads)[row] = {unit.max, unit.softmax * factor,
                                            unit.smoothing * factor, unit.target * factor};
  }
};

// Turns each row's best logits into log-probabilities, in place.
struct ToLogProbs : RowKernel {
  static constexpr bool kWarpPerItem = false;
  static constexpr int64_t kSpan = 32;  // logits per item
  StatsByRank stats;
  int64_t first_row;  // among those of `stats`
  int64_t count;
  void* logits;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t spans = ceil_div(count, kSpan);
    const int64_t row = item / spans;
    const int64_t first = item % spans * kSpan;
    const int64_t end = first + kSpan < count ? first + kSpan : count;
    const RowStats<A> merged = stats.merged<A>(first_row + row);
    const A log_total = std::log(merged.exp_sum);
    A* values = static_cast<A*>(logits) + row * count;
    for (int64_t i = first; i < end; ++i) values[i] = values[i] - merged.max - log_total;
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_ROW_KERNEL(APPLY) \
  APPLY(fc_softmax::CombineRanks);    \
  APPLY(fc_softmax::ScaleRowGrads);   \
  APPLY(fc_softmax::ToLogProbs)

namespace torch_ext {
TE_FOR_EACH_ROW_KERNEL(TE_DECLARE_KERNEL);
}
