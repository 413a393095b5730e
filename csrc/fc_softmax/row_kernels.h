// The O(rows x features) steps around the sweep over classes, written once for both devices.
//
// Each kernel runs `items` independent items. A `Lanes` type spreads an item's features over a
// CUDA warp, or loops over them on the CPU; kernels with kWide == false get one lane.
// Everything that concerns a row's target happens here, in the accumulator's precision.
#pragma once

#include <algorithm>

#include "fc_softmax/math.h"
#include "fc_softmax/matrix.h"

#ifdef __CUDACC__
#define TE_ROW_FUNCTION __device__
#else
#define TE_ROW_FUNCTION
#endif

namespace torch_ext::fc_softmax {

// A row's column is its target's place among this rank's classes, or one of these.
constexpr int64_t kElsewhere = -1;
constexpr int64_t kIgnored = -2;

struct RowKernel {
  int64_t items;
  bool is_double;
};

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
    A cosine = 0;
    A logit = 0;
    A logit_without_margin = 0;
    A slope = 1;  // of the logit, by the (scaled) vectors' dot product
  };

  template <class A, class Lanes>
  TE_ROW_FUNCTION Pair<A> measure(int64_t row, int64_t column) const {
    const Matrix own = input.only(row);
    const auto x = [&](int64_t i) { return own.load<A>(0, i); };
    const Matrix vector = column < 0 ? Matrix{} : weight.only(column);
    const auto w = [&](int64_t i) { return vector.load<A>(0, i); };
    const auto square_sum = [&](auto value) {
      return Lanes::sum(features, [&](int64_t i) {
        const A element = value(i);
        return element * element;
      });
    };
    const bool normalized = formula.cosine_scale != 0;
    Pair<A> pair;
    if (normalized) pair.input_scale = inverse_norm(square_sum(x));
    if (column < 0 || !(needs_logit || normalized || formula.softcap != 0)) return pair;

    const A dot = Lanes::sum(features, [&](int64_t i) { return x(i) * w(i); });
    if (!normalized) {
      const A cap = A(formula.softcap);
      const A linear = dot + (bias != nullptr ? static_cast<const A*>(bias)[column] : 0);
      pair.logit = pair.logit_without_margin = cap != 0 ? cap * std::tanh(linear / cap) : linear;
      if (cap != 0) pair.slope = softcap_slope(pair.logit, cap);
      return pair;
    }
    pair.weight_scale = inverse_norm(square_sum(w));
    pair.cosine = dot * pair.input_scale * pair.weight_scale;
    A sine_squared = 1 - pair.cosine * pair.cosine;
    if (sine_squared < A(0.5)) {  // near the poles that difference has no digits left
      const A along = pair.cosine * pair.weight_scale;
      sine_squared = square_sum([&](int64_t i) { return x(i) * pair.input_scale - along * w(i); });
    }
    const auto [logit, slope] = margin_logit(formula, pair.cosine, std::sqrt(sine_squared));
    pair.logit = logit;
    pair.logit_without_margin = A(formula.cosine_scale) * pair.cosine;
    pair.slope = slope;
    return pair;
  }
};

// Finds each row's column, starts its statistics, and writes the row as the products will read
// it: normalised under cosine_scale, zero if ignored, and padded with zeros.
struct PrepareRows : RowKernel {
  static constexpr bool kWide = true;
  TargetPairs pairs;
  const int64_t* targets;
  int64_t ignore_index;
  int64_t total_classes;
  int64_t first_class;
  int64_t class_count;  // of the sample, if there is one
  int64_t* columns;
  Matrix operand;
  void* stats;

  template <class A, class Lanes>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const int64_t column = find_column<Lanes>(targets[row]);
    const auto pair = pairs.measure<A, Lanes>(row, column);
    const Matrix own = pairs.input.only(row);
    const int64_t filled = column == kIgnored ? 0 : pairs.features;
    Lanes::fill(operand.only(row), 0, filled,
                [&](int64_t i) { return own.load<A>(0, i) * pair.input_scale; });
    Lanes::fill(operand.only(row), filled, round_up(pairs.features, kFeatureStep),
                [](int64_t) { return A(0); });
    if (!Lanes::is_first()) return;
    columns[row] = column;
    static_cast<RowStats<A>*>(stats)[row] = {.target = pair.logit,
                                             .target_without_margin = pair.logit_without_margin};
  }

  template <class Lanes>
  TE_ROW_FUNCTION int64_t find_column(int64_t target) const {
    if (target == ignore_index) return kIgnored;
    Lanes::check_class_id(target >= 0 && target < total_classes);
    const int64_t local = target - first_class;
    const int64_t* sample = pairs.weight.row_ids;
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

// Merges the ranks' statistics into each row's loss and gradient.
struct CombineRanks : RowKernel {
  static constexpr bool kWide = false;
  // [ranks, items + 1]. The extra entry's exp_sum counts the classes, and its logit_sum adds up
  // their weights. Under sampling, only a shard's own rank knows these.
  const void* stats;
  int64_t ranks;
  const int64_t* targets;
  const int64_t* columns;
  const void* class_weight;
  Formula formula;
  void* losses_and_weights;  // [2, items]
  bool* correct;
  void* grads;

  template <class A, class Lanes>
  TE_ROW_FUNCTION void run(int64_t row) const {
    RowStats<A> merged;
    A class_count = 0;
    A weight_sum = 0;
    for (int64_t rank = 0; rank < ranks; ++rank) {
      const auto* shard = static_cast<const RowStats<A>*>(stats) + rank * (items + 1);
      merged.merge(shard[row]);
      class_count += shard[items].exp_sum;
      weight_sum += shard[items].logit_sum;
    }
    const bool counted = columns[row] != kIgnored;
    A weight = 0;
    RowLoss<A> result{};
    if (counted) {
      weight = class_weight != nullptr ? static_cast<const A*>(class_weight)[targets[row]] : 1;
      result = row_loss(formula, merged, weight, class_count, weight_sum);
    }
    static_cast<A*>(losses_and_weights)[row] = result.loss;
    static_cast<A*>(losses_and_weights)[items + row] = weight;
    static_cast<RowGrad<A>*>(grads)[row] = result.grad;
    correct[row] = counted && merged.target_without_margin > merged.max;
  }
};

// Multiplies each row's gradient by the one that came in.
struct ScaleRowGrads : RowKernel {
  static constexpr bool kWide = false;
  const void* unit_grads;
  const int64_t* columns;
  const void* incoming;
  int64_t incoming_stride;
  const void* divisor;  // of a mean, or null
  void* grads;

  template <class A, class Lanes>
  TE_ROW_FUNCTION void run(int64_t row) const {
    A factor = static_cast<const A*>(incoming)[row * incoming_stride];
    if (divisor != nullptr) factor /= *static_cast<const A*>(divisor);
    if (columns[row] == kIgnored) factor = 0;
    const RowGrad<A> unit = static_cast<const RowGrad<A>*>(unit_grads)[row];
    static_cast<RowGrad<A>*>(grads)[row] = {unit.max, unit.softmax * factor,
                                            unit.smoothing * factor, unit.target * factor};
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
  static constexpr bool kWide = true;
  TargetPairs pairs;
  const int64_t* columns;
  const void* grads;
  Matrix grad_operand;
  double input_factor;
  Matrix grad_input;
  void* target_terms;

  template <class A, class Lanes>
  TE_ROW_FUNCTION void run(int64_t row) const {
    const int64_t column = columns[row];
    const auto pair = pairs.measure<A, Lanes>(row, column);
    const A grad_dot =
        column < 0 ? 0 : static_cast<const RowGrad<A>*>(grads)[row].target * pair.slope;
    const A of_vector = grad_dot * pair.weight_scale;
    if (Lanes::is_first()) {
      static_cast<TargetTerm<A>*>(target_terms)[row] = {
          of_vector * pair.input_scale, of_vector * pair.cosine * pair.weight_scale};
    }
    if (grad_input.data == nullptr) return;
    const auto write = [&](auto value) {
      Lanes::fill(grad_input.only(row), 0, pairs.features, value);
    };
    if (column == kIgnored) return write([](int64_t) { return A(0); });

    const Matrix own = pairs.input.only(row);
    const A* swept = grad_operand.row<A>(row);
    // Where the target is another rank's, of_vector is zero and any vector will do.
    const Matrix vector = column < 0 ? own : pairs.weight.only(column);
    const auto unit = [&](int64_t i) { return own.load<A>(0, i) * pair.input_scale; };
    const auto grad = [&](int64_t i) { return swept[i] + of_vector * vector.load<A>(0, i); };
    const A factor = A(input_factor) * pair.input_scale;
    if (pairs.formula.cosine_scale == 0) return write([&](int64_t i) { return factor * grad(i); });
    const A radial = Lanes::sum(pairs.features, [&](int64_t i) { return unit(i) * grad(i); });
    write([&](int64_t i) { return factor * (grad(i) - radial * unit(i)); });
  }
};

// Adds the rows' target terms to the gradients of weight and bias. Rows come sorted by column,
// and the first of each run sums the run, so the order is fixed and the sum is rounded once.
struct AddTargetGrads : RowKernel {
  static constexpr bool kWide = true;
  static constexpr int64_t kSpan = 128;  // features per item: a frequent class is not one warp's
  TargetPairs pairs;
  int64_t rows;
  const int64_t* sorted_columns;
  const int64_t* sorted_rows;
  const void* target_terms;
  Matrix grad_weight;
  void* grad_bias;

  template <class A, class Lanes>
  TE_ROW_FUNCTION void run(int64_t item) const {
    const int64_t begin = item % rows;
    const int64_t first_feature = item / rows * kSpan;
    const int64_t column = sorted_columns[begin];
    if (column < 0 || (begin > 0 && sorted_columns[begin - 1] == column)) return;
    int64_t length = 1;  // by doubling steps, then halving ones
    const auto in_run = [&](int64_t k) {
      return begin + k < rows && sorted_columns[begin + k] == column;
    };
    int64_t step = 1;
    for (; in_run(length + step - 1); step *= 2) length += step;
    while ((step /= 2) > 0) length += in_run(length + step - 1) ? step : 0;
    const int64_t* run = sorted_rows + begin;
    const auto* terms = static_cast<const TargetTerm<A>*>(target_terms);

    if (grad_bias != nullptr && first_feature == 0) {
      const A sum = Lanes::sum(length, [&](int64_t k) { return terms[run[k]].of_input; });
      if (Lanes::is_first()) static_cast<A*>(grad_bias)[column] += sum;
    }
    if (grad_weight.data == nullptr) return;
    const A of_weight = Lanes::sum(length, [&](int64_t k) { return terms[run[k]].of_weight; });
    const Matrix out = grad_weight.only(column);
    const Matrix vector = pairs.weight.only(column);
    const int64_t end = std::min(first_feature + kSpan, pairs.features);
    const Matrix first_row = pairs.input.only(run[0]);
    const A of_input = terms[run[0]].of_input;
    const auto first_term = [&](int64_t i) {
      return of_input * first_row.load<A>(0, i) - of_weight * vector.load<A>(0, i);
    };
    if (length == 1) {  // the usual case, and a loop that vectorises
      return Lanes::fill(out, first_feature, end,
                         [&](int64_t i) { return out.load<A>(0, i) + first_term(i); });
    }
    Lanes::fill(out, first_feature, end, [&](int64_t i) {
      A sum = first_term(i);
      for (int64_t k = 1; k < length; ++k) {
        sum += terms[run[k]].of_input * pairs.input.load<A>(run[k], i);
      }
      return out.load<A>(0, i) + sum;
    });
  }
};

}  // namespace torch_ext::fc_softmax

#define TE_FOR_EACH_ROW_KERNEL(APPLY) \
  APPLY(fc_softmax::PrepareRows);     \
  APPLY(fc_softmax::CombineRanks);    \
  APPLY(fc_softmax::ScaleRowGrads);   \
  APPLY(fc_softmax::FinishRows);      \
  APPLY(fc_softmax::AddTargetGrads)

namespace torch_ext {
TE_FOR_EACH_ROW_KERNEL(TE_DECLARE_KERNEL);
}
