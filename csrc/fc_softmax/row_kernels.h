// Row kernels are the steps on a few numbers per row, written once for both devices. Each runs
// `items` independent items, in parallel. On a GPU an item gets a thread, or with kWarpPerItem a
// warp, whose loops `Warp` provides (cuda/rows.cu).
#pragma once

#include "fc_softmax/math.h"

namespace torch_ext::fc_softmax {

struct RowKernel {
  int64_t items;
  bool is_double;
};

// The first index in [0, count) for which `is_below` fails. It must not hold again after that.
// std::partition_point compiles for a GPU, but gives wrong answers there.
template <class IsBelow>
TE_ROW_FUNCTION int64_t count_below(int64_t count, const IsBelow& is_below) {
  int64_t first = 0;
  for (; count > 1; count -= count / 2) first += is_below(first + count / 2 - 1) ? count / 2 : 0;
  return first + (count > 0 && is_below(first) ? 1 : 0);
}

// Where each row's target is among this rank's classes.
struct TargetColumns {
  const int64_t* targets;  // null if the rows have none
  int64_t ignore_index;
  int64_t total_classes;
  int64_t first_class;
  int64_t class_count;  // of the sample, if there is one
  const int64_t* sample;

  TE_HOST_DEVICE bool is_ignored(int64_t row) const {
    return targets != nullptr && targets[row] == ignore_index;
  }

  TE_HOST_DEVICE bool is_valid(int64_t row) const {
    if (targets == nullptr) return true;
    return targets[row] == ignore_index || (targets[row] >= 0 && targets[row] < total_classes);
  }

  TE_ROW_FUNCTION int64_t find(int64_t row) const {
    if (targets == nullptr) return kElsewhere;
    if (targets[row] == ignore_index) return kIgnored;
    const int64_t local = targets[row] - first_class;
    if (sample == nullptr) return local >= 0 && local < class_count ? local : kElsewhere;
    const int64_t place = count_below(class_count, [&](int64_t at) { return sample[at] < local; });
    return place < class_count && sample[place] == local ? place : kElsewhere;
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

}  // namespace torch_ext::fc_softmax
