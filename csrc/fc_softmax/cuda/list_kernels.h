// The row kernels for the classes in the rows' lists. An entry is one place in one row's list.
#pragma once

#include <algorithm>

#include "fc_softmax/cuda/kernels.h"
#include "fc_softmax/cuda/pairs.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

struct Lists {
  const int64_t* columns;  // [rows, length]
  int64_t length;
};

// Sets the listed classes' scores to -inf. An item is an entry.
struct MaskListed : RowKernel {
  static constexpr bool kWarpPerItem = false;
  Lists lists;
  Slab slab;
  Matrix scores;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t entry) const {
    const int64_t place = lists.columns[entry] - slab.first;
    if (place >= 0 && place < slab.count) scores.store(entry / lists.length, place, kMasked<A>);
  }
};

// Writes the listed classes' logits to `values`. Or, if there is room for terms, makes those from
// the logits' gradients in `values`. An item is an entry.
struct MeasureListed : RowKernel {
  static constexpr bool kWarpPerItem = true;
  Pairs pairs;
  Lists lists;
  const int64_t* target_columns;
  void* values;
  PairTerms terms;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t entry) const {
    const int64_t row = entry / lists.length;
    const int64_t column = lists.columns[entry];
    if (column < 0 || target_columns[row] == kIgnored) return;
    const Pair<A> pair = pairs.measure<A, Warp>(row, column, {pairs.margins<A>(row).scale, 0, 0});
    if (!Warp::is_first()) return;
    A& value = static_cast<A*>(values)[entry];
    if (terms.data == nullptr) {
      value = pair.logit.value;
    } else {
      terms.of_row<A>(row)[1 + entry % lists.length] = pair.term(value);
    }
  }
};

// Adds the lists' terms to the gradient by the GEMMs' rows, in the lists' order. An item is a span
// of a row's features.
struct AddListedToRows : RowKernel {
  static constexpr bool kWarpPerItem = true;
  Pairs pairs;
  Lists lists;
  int64_t rows;
  const int64_t* target_columns;
  PairTerms terms;
  Matrix grad_gemm_input;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t row = item % rows;
    if (target_columns[row] == kIgnored) return;
    const int64_t first = item / rows * kFeatureSpan;
    const int64_t* columns = lists.columns + row * lists.length;
    const PairTerm<A>* listed = terms.of_row<A>(row) + 1;
    const A folded_scale = pairs.folded_scale<A>(row);
    const Matrix out = grad_gemm_input.only(row);
    Warp::fill(out, first, std::min(first + kFeatureSpan, pairs.features), [&](int64_t i) {
      A sum = 0;
      for (int64_t k = 0; k < lists.length; ++k) {
        if (columns[k] >= 0) sum += listed[k].of_vector * pairs.weight.load<A>(columns[k], i);
      }
      return out.load<A>(0, i) + sum / folded_scale;
    });
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_LIST_KERNEL(APPLY) \
  APPLY(fc_softmax::MaskListed);       \
  APPLY(fc_softmax::MeasureListed);    \
  APPLY(fc_softmax::AddListedToRows)

namespace torch_ext {
TE_FOR_EACH_LIST_KERNEL(TE_DECLARE_CUDA_KERNEL);
}
