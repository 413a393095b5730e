// A GPU's O(rows x features) steps before and after the slabs, as row kernels: a warp takes a row,
// and its lanes take the features. Everything that concerns a row's target happens here, in the
// accumulator's precision.
#pragma once

#include <algorithm>

#include "fc_softmax/matrix.h"
#include "fc_softmax/row_kernels.h"

namespace torch_ext::fc_softmax {

// Rows, and the vectors of their targets.
struct TargetPairs {
  Matrix input;
  Matrix weight;
  const void* bias;
  int64_t features;
  Formula formula;
  bool needs_logit;  // backward needs only the slope

  template <class A>
  struct Pair {
    A input_scale = 1;  // the inverse norms, under cosine_scale
    A weight_scale = 1;
    TargetLogit<A> logit;
  };

  // Only the row's own scale is found if its target is not among this rank's classes.
  template <class A, class Warp>
  TE_ROW_FUNCTION Pair<A> measure(int64_t row, int64_t column) const {
    const Matrix own = input.only(row);
    const auto x = [&](int64_t i) { return own.load<A>(0, i); };
    const Matrix vector = column < 0 ? Matrix{} : weight.only(column);
    const auto w = [&](int64_t i) { return vector.load<A>(0, i); };
    const auto square_sum = [&](auto value) {
      return Warp::sum(features, [&](int64_t i) {
        const A element = value(i);
        return element * element;
      });
    };
    const bool normalized = formula.cosine_scale != 0;
    Pair<A> pair;
    if (normalized) pair.input_scale = inverse_norm(square_sum(x));
    if (column < 0 || !(needs_logit || formula.bends_target())) return pair;

    const A dot = Warp::sum(features, [&](int64_t i) { return x(i) * w(i); });
    if (normalized) pair.weight_scale = inverse_norm(square_sum(w));
    const A offset = bias != nullptr ? static_cast<const A*>(bias)[column] : 0;
    pair.logit = target_logit(
        formula, dot, offset, pair.input_scale, pair.weight_scale, [&](A of_x, A of_w) {
          return square_sum([&](int64_t i) { return x(i) * of_x - of_w * w(i); });
        });
    return pair;
  }
};

// Finds each row's column, starts its statistics, and writes the row as the GEMMs will read it:
// normalised under cosine_scale, zero if ignored, and padded with zeros.
struct PrepareRows : RowKernel {
  static constexpr bool kWarpPerItem = true;
  TargetPairs pairs;
  TargetColumns targets;
  int64_t* columns;
  Matrix gemm_input;
  void* stats;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    Warp::check_class_id(targets.is_valid(row));
    const int64_t column = targets.find(row);
    const auto pair = pairs.measure<A, Warp>(row, column);
    const Matrix own = pairs.input.only(row);
    const int64_t filled = column == kIgnored ? 0 : pairs.features;
    Warp::fill(gemm_input.only(row), 0, filled,
               [&](int64_t i) { return own.load<A>(0, i) * pair.input_scale; });
    Warp::fill(gemm_input.only(row), filled, round_up(pairs.features, kFeatureStep),
               [](int64_t) { return A(0); });
    if (!Warp::is_first()) return;
    columns[row] = column;
    static_cast<RowStats<A>*>(stats)[row] = {.target = pair.logit.value,
                                             .target_without_margin = pair.logit.without_margin};
  }
};

// A row adds  of_input * row - of_weight * class vector  to its target's weight gradient.
template <class A>
struct TargetTerm {
  A of_input;
  A of_weight;
};

// Adds the target's share to the sweep's gradient of a row, and undoes the row's normalisation.
struct FinishRows : RowKernel {
  static constexpr bool kWarpPerItem = true;
  TargetPairs pairs;
  const int64_t* columns;
  const void* grads;
  Matrix grad_gemm_input;
  double input_factor;
  Matrix grad_input;
  void* target_terms;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const int64_t column = columns[row];
    const auto pair = pairs.measure<A, Warp>(row, column);
    const A grad_dot =
        column < 0 ? 0 : static_cast<const RowGrad<A>*>(grads)[row].target * pair.logit.slope;
    const A of_vector = grad_dot * pair.weight_scale;
    if (Warp::is_first()) {
      const A radial = is_clamped(pair.weight_scale) ? 0 : of_vector * pair.logit.cosine;
      static_cast<TargetTerm<A>*>(target_terms)[row] = {of_vector * pair.input_scale,
                                                        radial * pair.weight_scale};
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
    const auto grad = [&](int64_t i) { return swept[i] + of_vector * vector.load<A>(0, i); };
    const A factor = A(input_factor) * pair.input_scale;
    if (pairs.formula.cosine_scale == 0 || is_clamped(pair.input_scale)) {
      return write([&](int64_t i) { return factor * grad(i); });
    }
    const A radial = Warp::sum(pairs.features, [&](int64_t i) { return unit(i) * grad(i); });
    write([&](int64_t i) { return factor * (grad(i) - radial * unit(i)); });
  }
};

// Adds the rows' target terms to the gradients of weight and bias. Rows come sorted by column,
// and the first of each run sums the run, so the order is fixed and the sum is rounded once.
struct AddTargetGrads : RowKernel {
  static constexpr bool kWarpPerItem = true;
  static constexpr int64_t kSpan = 128;  // features per item, so warps share a frequent class
  TargetPairs pairs;
  int64_t rows;
  const int64_t* sorted_columns;
  const int64_t* sorted_rows;
  const void* target_terms;
  Matrix grad_weight;
  void* grad_bias;

  template <class A, class Warp>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t begin = item % rows;
    const int64_t first_feature = item / rows * kSpan;
    const int64_t column = sorted_columns[begin];
    if (column < 0 || (begin > 0 && sorted_columns[begin - 1] == column)) return;
    int64_t length = 1;  // of the run, found by exponential search
    const auto in_run = [&](int64_t k) {
      return begin + k < rows && sorted_columns[begin + k] == column;
    };
    int64_t step = 1;
    for (; in_run(length + step - 1); step *= 2) length += step;
    while ((step /= 2) > 0) length += in_run(length + step - 1) ? step : 0;
    const int64_t* run = sorted_rows + begin;
    const auto* terms = static_cast<const TargetTerm<A>*>(target_terms);

    if (grad_bias != nullptr && first_feature == 0) {
      const A sum = Warp::sum(length, [&](int64_t k) { return terms[run[k]].of_input; });
      if (Warp::is_first()) static_cast<A*>(grad_bias)[column] += sum;
    }
    if (grad_weight.data == nullptr) return;
    const A of_weight = Warp::sum(length, [&](int64_t k) { return terms[run[k]].of_weight; });
    const Matrix out = grad_weight.only(column);
    const Matrix vector = pairs.weight.only(column);
    const int64_t end = std::min(first_feature + kSpan, pairs.features);
    const Matrix first_row = pairs.input.only(run[0]);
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
        sum += terms[run[k]].of_input * pairs.input.load<A>(run[k], i);
      }
      return out.load<A>(0, i) + sum;
    });
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_TARGET_KERNEL(APPLY) \
  APPLY(fc_softmax::PrepareRows);        \
  APPLY(fc_softmax::FinishRows);         \
  APPLY(fc_softmax::AddTargetGrads)

namespace torch_ext {
TE_FOR_EACH_TARGET_KERNEL(TE_DECLARE_CUDA_KERNEL);
}
