// The loss's formulas for one row, shared by CPU and CUDA. A is float or double.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "core/kernel.h"

// For templates that call a device's own lambdas.
#ifdef __CUDACC__
#define TE_ROW_FUNCTION __device__
#else
#define TE_ROW_FUNCTION
#endif

namespace torch_ext::fc_softmax {

enum class Phase : uint8_t { Forward, Backward };

// A row's column is its target's place among this rank's classes, or one of these.
constexpr int64_t kElsewhere = -1;
constexpr int64_t kIgnored = -2;

// The options of a cosine head that may be tensors, for one row. Their gradients have this form
// too.
template <class A>
struct Margins {
  A scale;
  A arc;
  A cos;

  TE_HOST_DEVICE bool is_valid() const {
    constexpr A kMost = std::numeric_limits<A>::max();
    return scale > 0 && scale <= kMost && std::abs(arc) <= A(std::numbers::pi / 2) &&
           std::abs(cos) <= kMost;
  }
};
constexpr int64_t kMarginsFields = 3;

// What the formulas need of the options. Zero turns each of the first six off. The temperature is
// in softcap, cosine_scale and dot_scale already.
struct Formula {
  double label_smoothing = 0;
  double z_loss = 0;
  double softcap = 0;
  double cosine_scale = 0;
  double arc_margin = 0;
  double cos_margin = 0;
  double dot_scale = 1;  // without cosine_scale, logit = softcap(dot_scale * dot product + bias)
  bool entropy = false;  // whether RowStats::entropy_sum and RowGrad::entropy are used

  // What multiplies the dot products, of unit vectors under cosine_scale.
  TE_HOST_DEVICE double scale() const { return cosine_scale != 0 ? cosine_scale : dot_scale; }

  // `by_row` is null, or holds Margins that replace the numbers above. cosine_scale is then 1.
  template <class A>
  TE_HOST_DEVICE Margins<A> margins(const void* by_row, int64_t row) const {
    if (by_row != nullptr) return static_cast<const Margins<A>*>(by_row)[row];
    return {A(scale()), A(arc_margin), A(cos_margin)};
  }

  // Whether the slope of the target's logit depends on the vectors. If not, it is dot_scale.
  TE_HOST_DEVICE bool bends_target() const { return softcap != 0 || cosine_scale != 0; }
};

// A running maximum starts here, not at -inf, so that a masked logit minus it is never NaN.
template <class A>
constexpr A kLowest = std::numeric_limits<A>::lowest();

template <class A>
constexpr A kMasked = -std::numeric_limits<A>::infinity();

// Label smoothing's sums scale the class weights by this, so that they stay finite even where
// many logits are kLowest.
template <class A>
constexpr A kWeightScale = A(0x1p-32);

// A row's logits over some set of classes. The first five fields leave out the target, and the
// classes in the row's list.
template <class A>
struct RowStats {
  A max = kLowest<A>;
  A exp_sum = 0;  // of exp(logit - max), each times its class's sampling correction
  // These two serve label smoothing. A plain sum of large logits would lose their differences.
  A gap_sum = 0;      // of scaled class weight * (max - logit)
  A weight_sum = 0;   // of the scaled class weights
  A entropy_sum = 0;  // of exp(logit - max) * (max - logit)
  A target = 0;       // the target's logit, or zero if it is in another set
  A target_without_margin = 0;

  // gap_sum, measured from a maximum that is at least `max`.
  TE_HOST_DEVICE A gap_sum_at_max(A larger) const {
    return weight_sum != 0 ? gap_sum + weight_sum * (larger - max) : gap_sum;
  }

  // The same for entropy_sum.
  TE_HOST_DEVICE A entropy_sum_at_max(A larger) const {
    const A decay = std::exp(max - larger);
    return decay != 0 ? (entropy_sum + exp_sum * (larger - max)) * decay : 0;
  }

  TE_HOST_DEVICE void merge(const RowStats& other) {
    const A larger = other.max > max ? other.max : max;
    entropy_sum = entropy_sum_at_max(larger) + other.entropy_sum_at_max(larger);
    exp_sum = exp_sum * std::exp(max - larger) + other.exp_sum * std::exp(other.max - larger);
    gap_sum = gap_sum_at_max(larger) + other.gap_sum_at_max(larger);
    max = larger;
    weight_sum += other.weight_sum;
    target += other.target;
    target_without_margin += other.target_without_margin;
  }
};
constexpr int64_t kRowStatsFields = 7;

// The gradient of a row's loss: `target` for the target's logit, and for any other class
//   (softmax + entropy * (max - logit)) * exp(logit - max) * correction - smoothing * class weight.
template <class A>
struct RowGrad {
  A max = -kLowest<A>;  // so that a blank row's exponentials vanish
  A softmax = 0;        // includes the division by the sum of exponentials
  A smoothing = 0;
  A target = 0;
  A entropy = 0;
};
constexpr int64_t kRowGradFields = 5;

template <class A>
struct RowLoss {
  A loss;
  RowGrad<A> grad;
};

// With smoothing e, class weights w and L = logsumexp(z), the loss is
//   (1 - e) w_t (L - z_t) + e / C sum_j w_j (L - z_j) + z_loss w_t L^2.
template <class A>
TE_HOST_DEVICE RowLoss<A> row_loss(const Formula& formula, const RowStats<A>& stats,
                                   A target_weight, A class_count, A all_class_weights) {
  const A max = stats.target > stats.max ? stats.target : stats.max;
  const A others = stats.exp_sum * std::exp(stats.max - max);
  const A own = std::exp(stats.target - max);
  const A total = own + others;
  // log1p, and `others / total` for 1 - p_t below, keep the digits of a confident row.
  const A log_total = own == 1 ? std::log1p(others) : std::log(total);
  const A logsumexp = max + log_total;

  const A hard = A(1 - formula.label_smoothing) * target_weight;
  const A smoothing = formula.label_smoothing != 0 ? A(formula.label_smoothing) / class_count : 0;
  const A z_weight = A(formula.z_loss) * target_weight;
  A loss = hard * (max - stats.target + log_total) + z_weight * logsumexp * logsumexp;
  if (smoothing != 0) {
    const A target_gap = target_weight * kWeightScale<A> * (max - stats.target);
    loss += smoothing / kWeightScale<A> * (stats.gap_sum_at_max(max) + target_gap) +
            smoothing * all_class_weights * log_total;
  }
  const A soft = smoothing * all_class_weights + 2 * z_weight * logsumexp;
  return {loss,
          {max, (hard + soft) / total, smoothing,
           (soft * own - hard * others) / total - smoothing * target_weight}};
}

template <class A>
constexpr A kLeastNorm = A(1e-12);  // F.normalize's eps

template <class A>
TE_HOST_DEVICE A inverse_norm(A square_sum) {
  const A norm = std::sqrt(square_sum);
  return 1 / (norm < kLeastNorm<A> ? kLeastNorm<A> : norm);
}

// Whether the vector with this inverse_norm() is shorter than kLeastNorm. It is then multiplied by
// a constant, so it becomes no unit vector, and its gradient keeps the radial part.
template <class A>
TE_HOST_DEVICE bool is_clamped(A inverse) {
  return inverse >= 1 / kLeastNorm<A>;
}

template <class A>
TE_HOST_DEVICE A softcap_slope(A capped_logit, A softcap) {
  const A ratio = capped_logit / softcap;
  return A(1) - ratio * ratio;
}

template <class A>
struct TargetLogit {
  A value = 0;
  A without_margin = 0;
  A slope = 1;  // of the value, by the cosine if there is one, and otherwise by the dot product
  A cosine = 0;
  A slope_by_arc = 0;

  // The gradient of the row's Margins, from that of the value. It lacks scale_grad()'s term.
  TE_HOST_DEVICE Margins<A> margin_grads(const Margins<A>& margins, A grad) const {
    return {grad * (value - slope * cosine) / margins.scale, grad * slope_by_arc,
            -grad * margins.scale};
  }
};

// All logits but a target's are proportional to the scale, as they are to the length of the
// normalised row. `radial` is that row times the gradient by it, with the target's term.
template <class A>
TE_HOST_DEVICE A scale_grad(const Margins<A>& margins, A radial) {
  return radial / margins.scale;
}

// Of a row x and its class vector w, whose inverse norms the scales are under cosine_scale.
// square_distance(a, b) gives |a x - b w|^2.
template <class A, class SquareDistance>
TE_ROW_FUNCTION TargetLogit<A> target_logit(const Formula& formula, const Margins<A>& margins,
                                            A dot, A bias, A input_scale, A weight_scale,
                                            const SquareDistance& square_distance) {
  const A scale = margins.scale;
  if (formula.cosine_scale == 0) {
    const A cap = A(formula.softcap);
    const A uncapped = scale * dot + bias;
    const A logit = cap != 0 ? cap * std::tanh(uncapped / cap) : uncapped;
    return {logit, logit, cap != 0 ? scale * softcap_slope(logit, cap) : scale};
  }
  const A cosine = dot * input_scale * weight_scale;
  A sine_squared = 1 - cosine * cosine;
  // Near the poles that difference has no digits left. Unit vectors have a better formula.
  if (sine_squared < A(0.5) && !is_clamped(input_scale) && !is_clamped(weight_scale)) {
    sine_squared = square_distance(input_scale, cosine * weight_scale);
  }
  const A sine = sine_squared < 0 ? 0 : std::sqrt(sine_squared);
  const A arc = margins.arc;
  const A arc_cos = std::cos(arc);
  const A arc_sin = std::sin(arc);
  A value = cosine - arc * arc_sin;
  A slope = 1;
  A slope_by_arc = -arc_sin - arc * arc_cos;
  const A turned_sine = sine * arc_cos + cosine * arc_sin;  // of angle + arc
  if (arc < 0 && turned_sine <= 0 && cosine >= 0) {         // the angle stops at 0
    value = 1;
    slope = slope_by_arc = 0;
  } else if (arc < 0 || cosine > -arc_cos) {
    value = cosine * arc_cos - sine * arc_sin;
    slope_by_arc = -turned_sine;
    // At the pole the angle has a kink, and zero is a subgradient of it.
    const bool at_pole = sine < 16 * std::numeric_limits<A>::epsilon();
    slope = arc_cos + (at_pole ? 0 : arc_sin * cosine / sine);
  }
  return {scale * (value - margins.cos), scale * cosine, scale * slope, cosine,
          scale * slope_by_arc};
}

}  // namespace torch_ext::fc_softmax
