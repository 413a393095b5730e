// A pair is a row and one class vector: its target's, or that of a class in its list. A warp works
// on a pair apart from the GEMMs, in the accumulator's precision, and its lanes take the features.
#pragma once

#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

namespace torch_ext::fc_softmax {

// A pair adds  of_input * row - of_weight * class vector  to the class vector's gradient, and
// of_vector * class vector  to the gradient by the row, which under cosine_scale is normalised.
template <class A>
struct PairTerm {
  A of_input;
  A of_weight;
  A of_vector;
};
constexpr int64_t kPairTermFields = 3;

// [rows, per_row] PairTerms. A row's first is its target's, and those of its list follow.
struct PairTerms {
  void* data;
  int64_t per_row;

  template <class A>
  TE_HOST_DEVICE PairTerm<A>* of_row(int64_t row) const {
    return static_cast<PairTerm<A>*>(data) + row * per_row;
  }
};

template <class A>
struct Pair {
  A input_scale = 1;  // the inverse norms, under cosine_scale
  A weight_scale = 1;
  TargetLogit<A> logit;

  TE_HOST_DEVICE PairTerm<A> term(A grad_logit) const {
    const A of_vector = grad_logit * logit.slope * weight_scale;
    const A radial = is_clamped(weight_scale) ? 0 : of_vector * logit.cosine;
    return {of_vector * input_scale, radial * weight_scale, of_vector};
  }
};

struct Pairs {
  Matrix input;
  Matrix weight;
  const void* bias;
  const void* row_margins;
  int64_t features;
  Formula formula;
  bool needs_logit;  // backward needs only the slope

  template <class A>
  TE_HOST_DEVICE Margins<A> margins(int64_t row) const {
    return formula.margins<A>(row_margins, row);
  }

  // A row's own scale goes into the row that the GEMMs read, so that they need none for each row.
  template <class A>
  TE_HOST_DEVICE A folded_scale(int64_t row) const {
    return row_margins != nullptr ? margins<A>(row).scale : 1;
  }

  // Only the row's inverse norm is found if the column is negative.
  template <class A, class Warp>
  TE_ROW_FUNCTION Pair<A> measure(int64_t row, int64_t column, const Margins<A>& margins) const {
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
    Pair<A> pair{.logit = {.slope = A(formula.dot_scale)}};
    if (normalized) pair.input_scale = inverse_norm(square_sum(x));
    if (column < 0 || !(needs_logit || formula.bends_target())) return pair;

    const A dot = Warp::sum(features, [&](int64_t i) { return x(i) * w(i); });
    if (normalized) pair.weight_scale = inverse_norm(square_sum(w));
    const A offset = bias != nullptr ? static_cast<const A*>(bias)[column] : 0;
    pair.logit = target_logit(
        formula, margins, dot, offset, pair.input_scale, pair.weight_scale, [&](A of_x, A of_w) {
          return square_sum([&](int64_t i) { return x(i) * of_x - of_w * w(i); });
        });
    return pair;
  }
};

// Features per item of the kernels that sum many pairs, so that several warps share a long sum.
constexpr int64_t kFeatureSpan = 128;

}  // namespace torch_ext::fc_softmax
