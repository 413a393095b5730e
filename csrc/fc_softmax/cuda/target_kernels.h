// A GPU's O(rows x features) steps before and after the slabs, as row kernels: a warp takes a row,
// and its lanes take the features. Everything that concerns a row's target happens here, in the
// accumulator's precision.
#pragma once

#include <algorithm>

#include "fc_softmax/cuda/pairs.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

// Finds each row's column, starts its statistics, and writes the row as the GEMMs will read it:
// normalised under cosine_scale, times its own scale, zero if ignored, and padded with zeros.
struct PrepareRows : RowKernel {
  static constexpr bool kWarpPerItem = true;
  Pairs pairs;
  TargetColumns targets;
  int64_t* columns;
  Matrix gemm_input;
  void* stats;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    Warp::check_class_id(targets.is_valid(row));
    const int64_t column = targets.find(row);
    const Margins<A> margins = pairs.margins<A>(row);
    Warp::check_margins(pairs.row_margins == nullptr || column == kIgnored || margins.is_valid());
    const Pair<A> pair = pairs.measure<A, Warp>(row, column, margins);
    const Matrix own = pairs.input.only(row);
    const int64_t filled = column == kIgnored ? 0 : pairs.features;
    const A scale = pair.input_scale * pairs.folded_scale<A>(row);
    Warp::fill(gemm_input.only(row), 0, filled,
               [&](int64_t i) { return own.load<A>(0, i) * scale; });
    Warp::fill(gemm_input.only(row), filled, round_up(pairs.features, kFeatureStep),
               [](int64_t) { return A(0); });
    if (!Warp::is_first()) return;
    columns[row] = column;
    static_cast<RowStats<A>*>(stats)[row] = {.target = pair.logit.value,
                                             .target_without_margin = pair.logit.without_margin};
  }
};

// Adds the target's share to the sweep's gradient of a row, and undoes the row's normalisation.
// It also finds the gradient of the row's Margins, and the target's PairTerm.
struct FinishRows : RowKernel {
  static constexpr bool kWarpPerItem = true;
  Pairs pairs;
  const int64_t* columns;
  const void* grads;
  Matrix grad_gemm_input;
  double input_factor;
  Matrix grad_input;
  void* grad_margins;
  PairTerms terms;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const int64_t column = columns[row];
    const Margins<A> margins = pairs.margins<A>(row);
    const Pair<A> pair = pairs.measure<A, Warp>(row, column, margins);
    const A grad_logit = column < 0 ? 0 : static_cast<const RowGrad<A>*>(grads)[row].target;
    const PairTerm<A> term = pair.term(grad_logit);
    auto* margin_grads = static_cast<Margins<A>*>(grad_margins);
    if (Warp::is_first() && column >= 0) {
      *terms.of_row<A>(row) = term;
      if (margin_grads != nullptr) margin_grads[row] = pair.logit.margin_grads(margins, grad_logit);
    }
    if (grad_input.data == nullptr) return;
    const auto write = [&](auto value) {
      Warp::fill(grad_input.only(row), 0, pairs.features, value);
    };
    if (column == kIgnored) return write([](int64_t) { return A(0); });

    const Matrix own = pairs.input.only(row);
    const A* swept = grad_gemm_input.row<A>(row);
    // Where the target is another rank's, of_vector is zero and any vector will do.
    const Matrix vector = column < 0 ? own : pairs.weight.only(column);
    const auto unit = [&](int64_t i) { return own.load<A>(0, i) * pair.input_scale; };
    const A folded_scale = pairs.folded_scale<A>(row);
    const auto grad = [&](int64_t i) {
      return folded_scale * swept[i] + term.of_vector * vector.load<A>(0, i);
    };
    const A factor = A(input_factor) * pair.input_scale;
    const bool projects = pairs.formula.cosine_scale != 0 && !is_clamped(pair.input_scale);
    A radial = 0;
    if (projects || margin_grads != nullptr) {
      radial = Warp::sum(pairs.features, [&](int64_t i) { return unit(i) * grad(i); });
    }
    if (margin_grads != nullptr && Warp::is_first()) {
      margin_grads[row].scale += scale_grad(margins, radial);
    }
    if (!projects) return write([&](int64_t i) { return factor * grad(i); });
    write([&](int64_t i) { return factor * (grad(i) - radial * unit(i)); });
  }
};

// Adds the pairs' terms to the gradients of weight and bias. Pairs come sorted by column, and the
// first of each run sums the run, so the order is fixed and the sum is rounded once. An item is a
// span of a pair's features.
struct AddPairsToClasses : RowKernel {
  static constexpr bool kWarpPerItem = true;
  Pairs pairs;
  int64_t count;
  const int64_t* sorted_columns;
  const int64_t* sorted_pairs;  // their places among the terms
  const int64_t* sorted_rows;
  const void* pair_terms;
  Matrix grad_weight;
  void* grad_bias;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t begin = item % count;
    const int64_t first_feature = item / count * kFeatureSpan;
    const int64_t column = sorted_columns[begin];
    if (column < 0 || (begin > 0 && sorted_columns[begin - 1] == column)) return;
    int64_t length = 1;  // of the run, found by exponential search
    const auto in_run = [&](int64_t k) {
      return begin + k < count && sorted_columns[begin + k] == column;
    };
    int64_t step = 1;
    for (; in_run(length + step - 1); step *= 2) length += step;
    while ((step /= 2) > 0) length += in_run(length + step - 1) ? step : 0;
    const int64_t* run = sorted_pairs + begin;
    const int64_t* rows = sorted_rows + begin;
    const auto* terms = static_cast<const PairTerm<A>*>(pair_terms);

    if (grad_bias != nullptr && first_feature == 0) {
      const A sum = Warp::sum(length, [&](int64_t k) { return terms[run[k]].of_input; });
      if (Warp::is_first()) static_cast<A*>(grad_bias)[column] += sum;
    }
    if (grad_weight.data == nullptr) return;
    const A of_weight = Warp::sum(length, [&](int64_t k) { return terms[run[k]].of_weight; });
    const Matrix out = grad_weight.only(column);
    const Matrix vector = pairs.weight.only(column);
    const int64_t end = std::min(first_feature + kFeatureSpan, pairs.features);
    const Matrix first_row = pairs.input.only(rows[0]);
    const A of_input = terms[run[0]].of_input;
    const auto first_term = [&](int64_t i) {
      return of_input * first_row.load<A>(0, i) - of_weight * vector.load<A>(0, i);
    };
    if (length == 1) {  // the usual case, and a loop that vectorises
      return Warp::fill(out, first_feature, end,
                        [&](int64_t i) { return out.load<A>(0, i) + first_term(i); });
    }
    Warp::fill(out, first_feature, end, [&](int64_t i) {
      A sum = first_term(i);
      for (int64_t k = 1; k < length; ++k) {
        sum += terms[run[k]].of_input * pairs.input.load<A>(rows[k], i);
      }
      return out.load<A>(0, i) + sum;
    });
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_TARGET_KERNEL(APPLY) \
  APPLY(fc_softmax::PrepareRows);        \
  APPLY(fc_softmax::FinishRows);         \
  APPLY(fc_softmax::AddPairsToClasses)

namespace torch_ext {
TE_FOR_EACH_TARGET_KERNEL(TE_DECLARE_CUDA_KERNEL);
}
