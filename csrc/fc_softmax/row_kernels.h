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

}  // namespace torch_ext::fc_softmax
